"""Checks each read of the loop IR against its write. It sees only kernels, and shares no reasoning with fusion."""

import os

from pirkit.backend.verifier.failure import VerificationError
from pirkit.backend.verifier.kernels import verify_kernels
from pirkit.backend.verifier.order import verify_order

__all__ = ["VerificationError", "is_verifying", "verify_kernels", "verify_order"]


def is_verifying() -> bool:
    return bool(os.environ.get("PIRKIT_VERIFY_KERNELS"))
