"""The proof that a captured step gives the device the same commands every time.

jit's tracer follows one call of the step, and each value gets a node in a dataflow graph. A
location that the step reads is *changing* if it ends up with another value, or is assigned what
depends on a changing one. So is the result of a call such as `time.time()`.

If nothing changing reaches a command or a branch, the next step starts with all other locations as
this one did. So it takes the same path and enqueues the same commands, and by induction all do.
That holds until something else changes those locations, which each `enqueue` checks.
"""
