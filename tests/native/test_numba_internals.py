"""Names what a new numba has changed. It reads pirkit's compiler as text, since that may no longer import."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import numba

PACKAGE = Path(__file__).parents[2] / "pirkit"
INTERNALS = PACKAGE / "backend" / "native" / "numba_internals.py"
USERS = [path for path in INTERNALS.parent.glob("*.py") if "from .numba_internals" in path.read_text()]

# The methods that pirkit overrides or calls, with the parameters that it counts on. An override that numba no longer
# calls would raise nothing.
METHODS = {
    "base.BaseContext": "refresh() subtarget(kws) get_constant_generic(builder,ty,val) get_constant_null(ty) "
    "cast(builder,val,fromty,toty)",
    "funcdesc.PythonFunctionDescriptor": "from_specialized_function(func_ir,typemap,restype,calltypes,mangler,inline,"
    "noalias,abi_tags)",
    "interpreter.Interpreter": "interpret(bytecode) post_process(peepholes,func_ir)",
    "lowering.Lower": "init() setup_function(fndesc) extract_function_arguments() pre_block(block) lower_block(block) "
    "lower_inst(inst) lower_assign(ty,inst) lower_expr(resty,expr) lower_normal_function(fndesc) typeof(varname) "
    "alloca(name,type) getvar(name) loadvar(name) storevar(value,name,argidx)",
    "typed_passes.PreLowerStripPhis": "_strip_phi_nodes(func_ir)",
    "typeinfer.TypeInferer": "typeof_const(inst,target,const) typeof_global(inst,target,gvar) add_type(var,tp,loc,"
    "unless_locked) resolve_value_type(inst,val) seed_argument(name,index,typ) build_constraint() "
    "propagate(raise_errors) unify(raise_errors)",
    "typing.context.BaseContext": "refresh() resolve_value_type(val) resolve_function_type(func,args,kws)",
}
FIELDS = {"ir.FunctionIR": ["_definitions"], "lowering.Lower": ["_singly_assigned_vars", "_blk_local_varmap"]}


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def found(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def test_numba_has_every_name():
    imports = [node for node in nodes(INTERNALS, ast.ImportFrom) if node.module.startswith("numba")]
    origins = {each.asname or each.name: f"{node.module}.{each.name}" for node in imports for each in node.names}
    members = {
        f"{origins[node.value.id]}.{node.attr}"
        for path in (INTERNALS, *USERS)
        for node in nodes(path, ast.Attribute)
        if isinstance(node.value, ast.Name) and node.value.id in origins
    }
    assert {"numba.core.types._undef_var", "numba.core.ir.Assign"} <= members
    # The kernel cache hashes the file with the version.
    gone = [name for name in sorted({*origins.values(), *members, "numba._version"}) if found(name) is None]
    assert not gone, f"numba {numba.__version__} has no {', '.join(gone)}"


def test_numbas_methods_and_fields_are_as_they_were():
    changed = []
    for owner, methods in METHODS.items():
        for name, parameters in re.findall(r"(\w+)\((.*?)\)", methods):
            method = found(f"numba.core.{owner}.{name}")
            now = method and ",".join(each for each in inspect.signature(method).parameters if each != "self")
            if now != parameters:
                changed.append(f"{owner}.{name}({parameters}) " + ("is gone" if now is None else f"takes ({now})"))
    for owner, fields in FIELDS.items():
        source = inspect.getsource(found(f"numba.core.{owner}"))
        changed += [f"{owner}.{field} is gone" for field in fields if not re.search(rf"self\.{field}\b", source)]
    assert not changed, f"in numba {numba.__version__}: {'; '.join(changed)}"


def test_one_file_imports_numba():
    importing = re.compile(r"^\s*(from|import) numba\b", re.MULTILINE)
    assert [path for path in PACKAGE.rglob("*.py") if importing.search(path.read_text("utf-8"))] == [INTERNALS]
