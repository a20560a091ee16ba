"""A sandbox backend for LangChain's Deep Agents: `create_deep_agent(backend=CoppiceSandbox(box))`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._blocking import Sandbox
from ._errors import BadRequest, FileNotFound, IsAFolder, PermissionDenied, TooLarge
from ._sandbox import AsyncSandbox
from ._waiting import block

__all__ = ["CoppiceSandbox"]

_FILE_ERRORS = {
    FileNotFound: "file_not_found",
    PermissionDenied: "permission_denied",
    IsAFolder: "is_directory",
}


class CoppiceSandbox(BaseSandbox):
    """Lets an agent work in a sandbox, which stays yours to checkpoint, roll back and delete.

    Commands run as `user`, for `timeout` seconds unless the agent says otherwise. With `atomic`,
    one that fails is undone, and the agent is told so.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox,
        *,
        user: str | None = None,
        timeout: float | None = 1800,
        atomic: bool = False,
    ) -> None:
        self._sandbox = sandbox.aio if isinstance(sandbox, Sandbox) else sandbox
        self._user, self._timeout, self._atomic = user, timeout, atomic

    @property
    def id(self) -> str:
        return self._sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return block(self._execute(command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await self._execute(command, timeout)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [block(self._upload(path, content)) for path, content in files]

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [await self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [block(self._download(path)) for path in paths]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await self._download(path) for path in paths]

    async def _execute(self, command: str, timeout: int | None) -> ExecuteResponse:
        limit = self._timeout if timeout is None else timeout or None
        try:
            # One pipe for both keeps their order.
            result = await self._sandbox.run(
                f"exec 2>&1; {command}", user=self._user, timeout=limit, atomic=self._atomic
            )
        except BadRequest as refusal:
            return ExecuteResponse(output=str(refusal), exit_code=126)
        output = result.stdout + result.stderr
        if result.timed_out or result.exceeded or result.guest_failure:
            output += f"\n[The command was ended: {result.reason}.]"
        if result.rolled_back:
            output += "\n[The command failed, so all that it changed has been undone.]"
        return ExecuteResponse(output, result.exit_code, result.truncated)

    async def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not _is_valid(path):
            return FileUploadResponse(path, error="invalid_path")
        try:
            await self._sandbox.write_file(path, content, user=self._user)
        except (BadRequest, FileNotFound) as error:
            return FileUploadResponse(path, error=_FILE_ERRORS.get(type(error), str(error)))
        return FileUploadResponse(path)

    async def _download(self, path: str) -> FileDownloadResponse:
        if not _is_valid(path):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, await self._sandbox.read_file(path, user=self._user))
        except (BadRequest, FileNotFound, TooLarge) as error:
            return FileDownloadResponse(path, error=_FILE_ERRORS.get(type(error), str(error)))


def _is_valid(path: str) -> bool:
    return path.startswith("/") and "\0" not in path
