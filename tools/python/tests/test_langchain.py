"""LangChain's own sandbox suite, unmodified, and a whole agent."""

import deepagents
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import scripted_model

from coppice_vm import Sandbox
from coppice_vm.langchain import CoppiceSandbox

# The suite holds backends to the protocol of deepagents 0.6, which 0.7 changed on purpose.
CHANGED_IN_0_7 = {
    "test_write_existing_file_fails": "write overwrites",
    "test_glob_with_directories": "glob leaves out folders",
    "test_glob": "glob returns absolute paths",
    "test_glob_basic_pattern": "glob returns absolute paths",
    "test_glob_hidden_files_explicitly": "glob returns absolute paths",
    "test_glob_with_character_class": "glob returns absolute paths",
    "test_glob_with_question_mark": "glob returns absolute paths",
}


@pytest.fixture(autouse=True)
def outdated(request):
    change = CHANGED_IN_0_7.get(request.node.originalname)
    if change and not deepagents.__version__.startswith("0.6."):
        request.applymarker(pytest.mark.xfail(reason=f"since deepagents 0.7, {change}"))


@pytest.mark.long
class TestCoppiceSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.create() as box:
            # One check expects a file's mode to stop the user, which cannot be root then.
            yield CoppiceSandbox(box, user="user")


def test_output_keeps_its_order_and_says_what_ended_the_command(box):
    backend = CoppiceSandbox(box, timeout=0.5)
    assert backend.execute("echo a; echo b >&2; echo c # d", timeout=0).output == "a\nb\nc\n"
    assert "syntax error" in backend.execute("if", timeout=0).output
    response = backend.execute("sleep 9999")
    assert response.exit_code == 124 and "timed out" in response.output


async def test_an_agents_failed_command_is_undone_and_it_is_told(box):
    model = scripted_model(
        ("execute", {"command": "echo kept >/note"}),
        ("execute", {"command": "rm /note; false"}),
        ("read_file", {"file_path": "/note"}),
    )
    agent = deepagents.create_deep_agent(model, backend=CoppiceSandbox(box.aio, atomic=True))
    state = await agent.ainvoke({"messages": "go"})
    _, failed, read = [message.text for message in state["messages"] if message.type == "tool"]
    assert "has been undone" in failed and "kept" in read
