"""op_check and its stages."""

from pirkit.testing.rule_check.call import Call
from pirkit.testing.rule_check.stages import check_call, op_check

__all__ = ["Call", "check_call", "op_check"]
