from loopwarden.journal.events import Started
from loopwarden.journal.spec import Need, NeedKind, RunSpec

STORED_AS_WORDS = {
    "the model compatible:test": NeedKind.MODEL,
    "the tool send": NeedKind.TOOL,
    "the extension Workspace('/app', until='true')": NeedKind.WORKSPACE,
    "the extension MCP(python server.py)": NeedKind.MCP,
    "the extension CodingAgent('claude')": NeedKind.CODING_AGENT,
    "the extension Audit": NeedKind.EXTENSION,
    "the command python job.py": NeedKind.CODE,
}


def read(metadata):
    return RunSpec.of(Started("the goal", None, metadata=metadata))


def test_needs_that_a_release_stored_as_words_have_their_kinds_and_read_the_same():
    needs = read({"needs": list(STORED_AS_WORDS)}).needs
    assert {str(need): need.kind for need in needs} == STORED_AS_WORDS


def test_a_needs_kind_does_not_depend_on_its_name():
    spec = RunSpec(needs=(Need(NeedKind.EXTENSION, "Workspace of mine"), Need(NeedKind.CODE, "the tool box")))
    assert read(spec.to_metadata()) == spec
