import functools

import pytest

import pirkit as pk


@pytest.fixture(autouse=True)
def compiled(request, monkeypatch):
    """The programs that a test has had compiled. They run on the interpreter, unless it asks for `kernels`."""
    programs = []

    def recording(prog):
        pk.verify(prog)
        programs.append(prog)
        return pk.compile(prog) if "kernels" in request.fixturenames else functools.partial(pk.interpret, prog)

    monkeypatch.setattr("pirkit.capture.graph.compile", recording)
    monkeypatch.setattr("pirkit.capture.segments.compile", recording)
    return programs


@pytest.fixture
def kernels():
    """Makes `to_static` use the real backend."""
