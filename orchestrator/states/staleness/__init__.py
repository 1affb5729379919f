"""Whether a result is stale: made from code, data, variables, defaults or a parent that have changed since."""

from .own_code import OwnCode as OwnCode
from .own_code import request_with_code as request_with_code
from .today import Today as Today
