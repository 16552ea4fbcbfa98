"""Gives way to hybrid_ep's adapters: an import returns whatever `sys.modules` holds at its end."""

import sys

from hybrid_ep.extension.deep_ep import install

del sys.modules[__name__]
install()
