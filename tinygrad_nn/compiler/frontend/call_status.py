"""The sentinels that `Specialization.call` returns when compiled code has not performed the call."""

STALE = object()  # a guard failed: something that the function reads has changed
FAILED = object()  # a run-time check failed, so the call must run eagerly and raise the ordinary error
