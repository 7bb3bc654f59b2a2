"""Strings that stand for objects, for the functions that Dynamo runs only on constants."""

import itertools
import weakref
from typing import Any

OWNERS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_UNUSED = map(str, itertools.count())


def new_token(owner: Any) -> str:
    OWNERS[token := next(_UNUSED)] = owner
    return token
