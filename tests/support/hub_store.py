"""What the loopback Hub holds: accounts, repos with their commits, and LFS objects. All of it is in memory."""

import hashlib
import secrets
from dataclasses import dataclass, field

LFS_SUFFIXES = (".zip", ".pkl", ".pth", ".npz", ".mp4")
TOKENS = {  # token: (account, whether it may write)
    "hf_loopback_me": ("me", True),
    "hf_loopback_me_read_only": ("me", False),
    "hf_loopback_other": ("other", True),
}


def is_lfs(path):
    return path.endswith(LFS_SUFFIXES)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag(path, content):
    return sha256(content) if is_lfs(path) else git_oid(content)


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    message: str = ""  # of the last commit that a client made
    commits: dict = field(default_factory=dict)  # hash: {path: content}, oldest first
    refs: dict = field(default_factory=dict)  # branch or tag: hash

    def __post_init__(self):
        rules = "".join(f"*{suffix} filter=lfs diff=lfs merge=lfs -text\n" for suffix in LFS_SUFFIXES)
        self.commit({".gitattributes": rules.encode()})

    @property
    def head(self):
        return self.refs["main"]

    @property
    def files(self):
        return self.commits[self.head]

    def find(self, revision):
        """The commit that a branch, a tag or the start of a hash means."""
        by_hash = (commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision))
        return self.refs.get(revision) or next(by_hash, None)

    def commit(self, changes, branch="main"):
        """Apply `changes`, in which None deletes a file, and return the new commit."""
        files = {**self.commits.get(self.refs.get(branch) or self.refs.get("main"), {}), **changes}
        commit = secrets.token_hex(20)
        self.commits[commit] = {path: content for path, content in files.items() if content is not None}
        self.refs[branch] = commit
        return commit


@dataclass
class Fault:
    pattern: str  # searched for in "METHOD /path"
    action: int | str  # an HTTP status; "cut" for half a body; "drop" for no answer; "stall"; "lose" for a lost reply
    times: float
    headers: dict
