"""Listing an S3 folder in which another tool has left a key with `//`, `..` or a control character.

obstore refuses the whole listing then, so pyarrow's client reads it.
"""

import os


def list_around_odd_keys(location: str, folder: str) -> dict[str, str]:
    """As `Blobs.list`, without those keys."""
    from pyarrow import fs

    bucket = fs.S3FileSystem(
        region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1",
        endpoint_override=os.environ.get("AWS_ENDPOINT") or os.environ.get("AWS_ENDPOINT_URL"),
    )
    path = f"{location.removeprefix('s3://')}/{folder}"
    entries = {}
    for entry in bucket.get_file_info(fs.FileSelector(path, allow_not_found=True)):
        name = entry.path[len(path) :]
        if name not in ("", ".", "..") and "/" not in name and name.isprintable():
            is_folder = entry.type == fs.FileType.Directory
            entries[name + "/" * is_folder] = "" if is_folder else f"{entry.size} {entry.mtime}"
    return entries
