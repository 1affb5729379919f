"""Keeping secrets out of what orch stores and shows. `rule` says what a secret is.

Other packages use the names below, `envfile` to load `.env`, and `audience` for file permissions.

- Is this secret? `is_credential`, `holds_credential`, `refuse_credentials`.
- These are, though no variable has them: `declare_secrets`.
- Mask this: `text.masked`, `masked_values`, `without_typed_credentials`, `without_url_passwords`,
  and for a stream of text `masks` with `mask_pattern`.
- Store this without secrets: `with_references` and `unresolved` write a `REFERENCE` to a variable
  in place of its value. `revealed` and `as_given` put the value back.
"""

from .known import declare_secrets, holds_credential, mask_pattern, masks, refuse_credentials
from .references import (
    REFERENCE,
    as_given,
    masked_values,
    number_reference,
    revealed,
    unresolved,
    with_references,
)
from .rule import is_credential, without_url_passwords
from .typed import without_typed_credentials

__all__ = [
    "REFERENCE",
    "as_given",
    "declare_secrets",
    "holds_credential",
    "is_credential",
    "mask_pattern",
    "masked_values",
    "masks",
    "number_reference",
    "refuse_credentials",
    "revealed",
    "unresolved",
    "with_references",
    "without_typed_credentials",
    "without_url_passwords",
]
