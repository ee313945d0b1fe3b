"""A soliton of the nonlinear Schrödinger equation, by split-step Fourier. It needs pyvkfft."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl import clmath
from pyvkfft.opencl import VkFFTApp

import cmdbuf

ctx = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(ctx)
N, LENGTH, STEPS, dt = 4096, 200.0, 500, np.float32(0.002)
x = (np.arange(N) / N - 0.5) * LENGTH
k = 2 * np.pi * np.fft.fftfreq(N, LENGTH / N)
u0 = np.exp(1j * x) / np.cosh(x)
dispersion = np.exp(-0.5j * k * k * dt)

fft = VkFFTApp((N,), np.complex64, queue)
dispersion_on_device = cla.to_device(queue, dispersion.astype(np.complex64))


@cmdbuf.jit
def step(u):
    intensity = u.real * u.real + u.imag * u.imag
    u = u * clmath.exp(np.complex64(1j * dt) * intensity)
    fft.fft(u)
    u *= dispersion_on_device
    return fft.ifft(u)


def solve(steps=STEPS):
    u = cla.to_device(queue, u0.astype(np.complex64))
    for _ in range(steps):
        u = step(u)
    return u.get()


def reference(steps=STEPS):
    u = u0
    for _ in range(steps):
        u = np.fft.ifft(dispersion * np.fft.fft(u * np.exp(1j * dt * abs(u) ** 2)))
    return u


if __name__ == "__main__":
    np.testing.assert_allclose(solve(), reference(), atol=1e-3)
    print("It agrees with numpy.", step.explain(), sep="\n")
