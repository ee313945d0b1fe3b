"""Define `cmdbuf.track_native_calls`."""

from cmdbuf.capture import hooks


def track_native_calls() -> None:
    """Make captures also record what libraries enqueue from C, from now on.

    Call it before the process's first OpenCL call, such as the one that makes a context. It raises
    if that is past, or if an OpenCL loader in the process does not load layers.
    """
    # Not sooner, since they load the layer, which not every system has.
    from cmdbuf.capture.native import listener, loaders

    loaders.put_layer_in()
    hooks.native_listener = listener.Listener
