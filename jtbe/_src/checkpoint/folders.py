"""Interprets a checkpoint's path. It is parsed only here, and no library gets a URL to decode."""

import dataclasses
import functools
import os
import re
import urllib.parse

import tensorstore

# TensorStore's drivers for the object stores that can create an object only if it is absent.
_BUCKET_DRIVERS = {"gs": "gcs", "s3": "s3"}


@dataclasses.dataclass(frozen=True)
class Folder:
    """A folder on a file system, or a prefix of keys in a bucket.

    Attributes:
      path: the absolute path, or the prefix with no slash at either end.
      scheme: "gs" or "s3" for a bucket, and otherwise None.
      bucket: the bucket's name, or None.
    """

    path: str
    scheme: str | None = None
    bucket: str | None = None

    def __post_init__(self) -> None:
        # TensorStore would take it for a slash, and write the arrays to another folder.
        if "\\" in self.path:
            raise ValueError(f"the path {str(self)!r} holds a backslash. Choose one without.")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.path}" if self.bucket else self.path

    @functools.cached_property
    def store(self) -> tensorstore.KvStore:
        """TensorStore's view of the files in this folder."""
        prefix = f"{self.path}/" if self.path else ""
        spec: dict[str, object] = {"driver": "file", "path": prefix}
        if self.scheme is not None:
            spec |= {"driver": _BUCKET_DRIVERS[self.scheme], "bucket": self.bucket}
        # AWS's own clients read these in the same order, so that Orbax and jtbe talk to one server.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if self.scheme == "s3" and endpoint:
            spec["endpoint"] = endpoint
        return tensorstore.KvStore.open(spec).result()

    def read(self, name: str) -> bytes | None:
        """Returns the bytes of a file in this folder, or None if there is no such file."""
        result = self.store.read(name).result()
        return result.value if result.state == "value" else None

    def names(self, prefix: str = "") -> list[str]:
        """Returns the relative paths that start with `prefix`, of files at any depth."""
        return [key.decode() for key in self.store.list(_keys_under(prefix)).result()]

    def delete(self, prefix: str) -> None:
        """Deletes the files whose relative paths start with `prefix`."""
        self.store.delete_range(_keys_under(prefix)).result()

    def child(self, name: str) -> "Folder":
        """Returns the folder of that name inside this one."""
        return dataclasses.replace(self, path=f"{self.path}/{name}" if self.path else name)

    def _without_links(self) -> str:
        return f"/{self.path}" if self.bucket else os.path.realpath(self.path)

    def path_to(self, other: "Folder") -> str:
        """Returns the relative path to another folder in the same bucket or file system."""
        return os.path.relpath(other._without_links(), self._without_links())

    def follow(self, relative: str) -> "Folder":
        """Returns the folder that `path_to` has described."""
        path = os.path.normpath(os.path.join(self._without_links(), relative))
        return dataclasses.replace(self, path=path.lstrip("/") if self.bucket else path)


def _keys_under(prefix: str) -> tensorstore.KvStore.KeyRange:
    """Returns the range of the keys that start with `prefix`."""
    if not prefix:
        return tensorstore.KvStore.KeyRange()
    first_key_after = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return tensorstore.KvStore.KeyRange(prefix, first_key_after)


def _of_url(text: str) -> Folder | None:
    """Returns the folder that a URL names, or None if `text` is not a URL."""
    match = re.fullmatch(r"([A-Za-z][\w+.:-]*)://([^/]*)(.*)", text, re.DOTALL)
    if match is None:
        return None
    scheme, host, path = match[1].lower(), match[2], match[3]
    if scheme == "file":
        if host not in ("", "localhost"):
            raise ValueError(f"{text!r} names the host {host!r}. Write file:///absolute/path.")
        return Folder(os.path.abspath(urllib.parse.unquote(path or "/")))
    if scheme not in _BUCKET_DRIVERS:
        raise ValueError(
            f"{text!r} has the scheme {scheme}://, where jtbe cannot publish a checkpoint "
            "atomically. Use a folder, gs:// or s3://."
        )
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not host or ".." in names:
        raise ValueError(f"{text!r} must be {scheme}://bucket/folder, with no '..' in it.")
    return Folder("/".join(names), scheme, host)


def of_user(path: str | os.PathLike[str]) -> Folder:
    """Returns the folder that an argument of `save` or `restore` names."""
    text = os.fspath(path)
    if not isinstance(text, str) or not text:
        raise ValueError(f"a checkpoint's path must name a folder, and {path!r} does not.")
    if re.match(r"(gs|s3|file):/[^/]", text):
        raise ValueError(
            f"{text!r} has one slash after its scheme, as pathlib.Path leaves a URL. Pass the URL "
            f"as a string, or {'./' + text!r} for a local folder of that name."
        )
    return _of_url(text) or Folder(os.path.abspath(os.path.expanduser(text)))


def of_orbax(directory: os.PathLike[str]) -> Folder:
    """Returns the folder that Orbax has made: it expands no `~`, and follows links before `..`."""
    text = os.fspath(directory)
    return _of_url(text) or Folder(os.path.realpath(text))
