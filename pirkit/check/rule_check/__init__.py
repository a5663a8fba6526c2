"""op_check and its stages."""

from pirkit.check.rule_check.call import Call
from pirkit.check.rule_check.stages import check_call, op_check

__all__ = ["Call", "check_call", "op_check"]
