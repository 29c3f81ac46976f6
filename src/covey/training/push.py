"""`covey export --push`: upload an export to the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from covey.errors import InputError, RunError
from covey.monitor import model_card
from covey.runtime.credentials import masked

_IN_NEW_REPOSITORY = {".gitattributes", "README.md"}
"""What the hub's own form for a new repository may put in it."""
_READ_BY_LOADERS = re.compile(
    r"(model|pytorch_model|adapter_model)[-\w]*\.(safetensors|bin)(\.index\.json)?"
    r"|\w*config\.json|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
    r"|tokenizer\.(json|model)|chat_template\.(json|jinja)"
)
"""Files that would be loaded in place of the new model's, or with them, if an old one stayed."""


class HubRepository:
    """A model repository that is safe to push to. It is created if it does not exist."""

    def __init__(self, name: str, *, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(f"--push: {name!r} is no repository. Write OWNER/NAME.") from None
        if not get_token():
            raise InputError("--push needs a token. Run `hf auth login`, or set HF_TOKEN.")
        self._hub, self._public = HfApi(), public
        with _explained(name):
            created = self._hub.create_repo(name, private=not public, exist_ok=True)
            self.name, self.url = created.repo_id, masked(created.url)
            self._checked_files()

    def upload(self, folder: Path, message: str) -> None:
        """Replace the repository's model with the folder's, in one commit."""
        # A new file system's `lost+found` is no part of the export.
        paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        new = sorted(path.as_posix() for path in paths if path.parts[0] != "lost+found")
        with _explained(self.name):
            # Checked again, since an export can take long enough for someone to change it.
            old = self._checked_files().difference(new)
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in old if _READ_BY_LOADERS.fullmatch(name)),
                *(CommitOperationAdd(name, folder / name) for name in new),
            ]
            self._hub.create_commit(self.name, operations, commit_message=message)

    def _checked_files(self) -> set[str]:
        """The repository's files. Refuses one of the wrong visibility, or with another's work."""
        info = self._hub.model_info(self.name)
        if not (info.private or self._public):
            raise InputError(
                f"--push: {self.name} is public. Add --public to publish the model there, or name "
                "a new repository, which will be private."
            )
        if info.private and self._public:
            raise InputError(
                f"--public: {self.name} is private, and making it public would publish its history "
                "too. Do that in its settings on the hub, or leave out --public."
            )
        files = {file.rfilename for file in info.siblings or ()}
        if files - _IN_NEW_REPOSITORY and model_card.TAG not in (info.tags or ()):
            raise InputError(
                f"--push: {self.name} holds files that covey did not push. Name a new repository, "
                f"or to replace its model, add the tag {model_card.TAG!r} to its card."
            )
        return files


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client, its HTTP library and Xet each raise their own kinds.
        cause = masked(" ".join(str(error).split())) or type(error).__name__
        raise RunError(
            f"cannot push to {name}. Check the connection, and that the token may write there.\n"
            f"  {cause}"
        ) from None
