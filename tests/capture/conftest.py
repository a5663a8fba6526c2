import functools

import pytest

import pirkit as pk
from pirkit import backend


@pytest.fixture(autouse=True)
def compiled(request, monkeypatch):
    """The programs that a test has had compiled. They run on the interpreter, unless it asks for `kernels`."""
    programs, compile_for_real = [], backend.compile

    def recording(prog):
        pk.verify(prog)
        programs.append(prog)
        return compile_for_real(prog) if "kernels" in request.fixturenames else functools.partial(pk.interpret, prog)

    monkeypatch.setattr(backend, "compile", recording)
    return programs


@pytest.fixture
def kernels():
    """Makes `to_static` use the real backend."""
