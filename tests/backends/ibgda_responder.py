"""The ibgda backend's kernels, with the software NIC of tests/responder between pretend nodes."""

from hybrid_ep.backend import register_backend
from hybrid_ep.backend._ibgda import IbgdaTransport
from hybrid_ep.backend._tuned import TunedBackend
from tests.responder.world import ThroughResponder


class ResponderTransport(ThroughResponder, IbgdaTransport):
    pass


@register_backend
class ResponderBackend(TunedBackend):
    name = "ibgda_responder"
    transport_type = ResponderTransport
