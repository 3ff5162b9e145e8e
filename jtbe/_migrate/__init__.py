"""The parts of `jtbe.migrate`. Nothing here imports torch.

arguments   reads FBGEMM's keywords and enums
optimizers  turns those into an optimizer
fbgemm      turns them into specs
configs     likewise TorchRec's configs
state       the weights of state dicts, in and out
slots       likewise an optimizer's slots
inputs      a KeyedJaggedTensor's fields
"""
