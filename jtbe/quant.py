"""Read-only tables for serving, in the bytes of FBGEMM's inference rows. D is a table's dim.

| Format | Bytes per row | Contents |
|---|---|---|
| `"fp32"`, `"fp16"` | 4D, 2D | the values |
| `"fp8"` | D | one code per value, with no scale |
| `"int8"`, `"int4"`, `"int2"` | 4 + D, 4 + D/2, 4 + D/4 | float16 scale and bias, then codes |
| `"int8_training"` | D + 8 | codes, then float32 scale and bias |

Example:
  >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
  >>> served = jtbe.quant.quantize(tables, "int4")
  >>> jtbe.lookup(served, {"item": jnp.array([[3, 7]])})["item"].shape
  (1, 8)
"""

from jtbe._src.quant.decoding import decode
from jtbe._src.quant.packed_table import PackedTable, pack
from jtbe._src.quant.quantization import quantize
from jtbe._src.quant.serving import from_packed

__all__ = ["PackedTable", "decode", "from_packed", "pack", "quantize"]
