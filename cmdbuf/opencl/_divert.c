/* Sends the calls of a native function to a Python handler, however the caller came by it.
 * diversion.py puts `trampoline` in the function's vectorcall slot. It cannot be a ctypes
 * callback, since exceptions must pass through. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

typedef PyObject *vectorcall(PyObject *, PyObject *const *, size_t, PyObject *);

static PyObject *handlers; /* by function */

static PyObject *trampoline(PyObject *function, PyObject *const *args, size_t flagged_count,
                            PyObject *names) {
    Py_ssize_t count = (Py_ssize_t)(flagged_count & 0xFFFFFF); /* the high bits are flags */
    PyObject *handler = PyObject_GetItem(handlers, function), *result = NULL;
    PyObject *positional = PyTuple_New(count), *keywords = names ? PyDict_New() : NULL;
    int failed = !handler || !positional || (names && !keywords);
    for (Py_ssize_t i = 0; !failed && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
    for (Py_ssize_t i = 0; !failed && names && i < PyTuple_Size(names); i++)
        failed = PyDict_SetItem(keywords, PyTuple_GetItem(names, i), args[count + i]);
    if (!failed) result = PyObject_Call(handler, positional, keywords);
    Py_XDECREF(handler);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *call_original(PyObject *saved, PyObject *const *args, Py_ssize_t count,
                               PyObject *names) {
    vectorcall *original = (vectorcall *)PyLong_AsVoidPtr(PyTuple_GetItem(saved, 1));
    return original(PyTuple_GetItem(saved, 0), args, (size_t)count, names);
}

static PyObject *bypass(PyObject *module, PyObject *args) {
    static PyMethodDef definition = {
        "original", (PyCFunction)(void (*)(void))call_original, METH_FASTCALL | METH_KEYWORDS, NULL};
    PyObject *function, *address;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyLong_Type, &address)) return NULL;
    return PyCFunction_NewEx(&definition, args, NULL);
}

static PyMethodDef methods[] = {{"bypass", bypass, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_divert", .m_methods = methods};

PyMODINIT_FUNC PyInit__divert(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *address = PyLong_FromVoidPtr((void *)trampoline);
    if (module && (PyModule_AddObjectRef(module, "handlers", handlers = PyDict_New()) ||
                   PyModule_AddObjectRef(module, "trampoline", address)))
        Py_CLEAR(module);
    Py_XDECREF(address);
    return module;
}
