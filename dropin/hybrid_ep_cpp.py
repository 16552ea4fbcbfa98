"""Importing `deep_ep` puts the adapters' module of this name in this one's place."""

import deep_ep  # noqa: F401
