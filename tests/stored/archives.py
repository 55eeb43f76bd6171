"""Files that repeat each other go into one archive."""

import tarfile


def pack(folder, archive):
    with tarfile.open(archive, "x:xz", preset=7) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=_anonymous)


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member
