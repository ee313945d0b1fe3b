/* Notes what PyOpenCL's native functions are given: a kernel's arguments, in a dict that the kernel
 * keeps, and each use of a leased buffer. presets.py puts `trampoline` in those functions'
 * vectorcall slots, and describes the notes. This is C because every launch of the process comes
 * through it. */
#include "leases.h"

typedef PyObject *vectorcall(PyObject *, PyObject *const *, size_t, PyObject *);
enum role {
    SETS_ONE, SETS_PAIRS, SETS_TRIPLES, SETS_ALL, SETS_OTHER, GIVES_HANDLE, TAKES_HANDLE,
    ENQUEUES, EXPOSES, EXPOSES_ANY
};

static PyObject *originals; /* an address and a role, by function */
static PyObject *notes_name, *stamp_name, *weak_name, *kept, *record; /* see _presets.pyi */

/* Revokes the leases that a call may take off their queue. Its arguments include the named ones. */
static void check_call(long role, PyObject *const *args, Py_ssize_t count, Py_ssize_t named) {
    if (role == SETS_ONE && count == 3) {
        pass_lease(args[0], args[1], args[2]);
    } else if (role == SETS_PAIRS && count == 2 && PyTuple_Check(args[1])) {
        for (Py_ssize_t at = 1; at < PyTuple_Size(args[1]); at += 2)
            pass_lease(args[0], PyTuple_GetItem(args[1], at - 1), PyTuple_GetItem(args[1], at));
    } else if (role == EXPOSES_ANY) {
        lease_epoch++;
    } else if (role == SETS_ONE || role >= GIVES_HANDLE) {
        PyObject *queue = role == ENQUEUES && count ? args[0] : NULL;
        for (Py_ssize_t at = 0; at < count + named; at++) check_use(args[at], queue);
    }
}

static PyObject *note_use(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "note_use takes two arguments");
    check_use(args[0], args[1]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int note(PyObject *notes, PyObject *index, PyObject *declared, PyObject *value) {
    PyObject *entry;
    int is_kept = PySet_Contains(kept, (PyObject *)Py_TYPE(value)) > 0;
    if (is_kept) {
        entry = declared ? PyTuple_Pack(2, declared, value) : Py_NewRef(value);
    } else if (declared || !(entry = PyObject_GetAttr(value, weak_name))) {
        PyErr_Clear();
        entry = PyObject_CallFunctionObjArgs(record, value, declared, NULL);
    }
    int failed = !entry || PyDict_SetItem(notes, index, entry);
    Py_XDECREF(entry);
    return failed;
}

/* Returns whether the notes are right for a call that has succeeded. */
static int note_call(PyObject *notes, long role, PyObject *const *args, Py_ssize_t count) {
    if (role == SETS_ONE) return count == 3 && !note(notes, args[1], NULL, args[2]);
    if (role == SETS_ALL) return 1; /* by the setters that it has called */
    if (role == SETS_OTHER || count != 2 || !PyTuple_Check(args[1])) return 0;
    Py_ssize_t width = role == SETS_PAIRS ? 2 : 3, length = PyTuple_Size(args[1]);
    for (Py_ssize_t at = 0; at + width <= length; at += width) {
        PyObject *declared = width == 3 ? PyTuple_GetItem(args[1], at + 1) : NULL;
        PyObject *value = PyTuple_GetItem(args[1], at + width - 1);
        if (note(notes, PyTuple_GetItem(args[1], at), declared, value)) return 0;
    }
    return 1;
}

/* Returns a new reference to a kernel's notes, or NULL. None there says that it is exposed. */
static PyObject *notes_of(PyObject *kernel, long role) {
    PyObject *own = PyObject_GenericGetDict(kernel, NULL), *fresh = NULL;
    PyObject *notes = own ? PyDict_GetItem(own, notes_name) : NULL;
    if (own && PyDict_GetItem(own, stamp_name)) PyDict_SetItem(own, stamp_name, Py_None);
    if (role >= GIVES_HANDLE) {
        if (notes && notes != Py_None) PyDict_Clear(notes);
        if (own) PyDict_SetItem(own, lease_name, Py_None);
        notes = fresh = Py_NewRef(Py_None);
    } else if (!notes && (role == SETS_ONE || role == SETS_ALL)) {
        notes = fresh = PyDict_New();
    }
    if (!own || (fresh && PyDict_SetItem(own, notes_name, fresh))) notes = NULL;
    notes = notes == Py_None ? NULL : Py_XNewRef(notes);
    Py_XDECREF(fresh);
    Py_XDECREF(own);
    return notes;
}

static PyObject *trampoline(PyObject *function, PyObject *const *args, size_t flagged_count,
                            PyObject *names) {
    Py_ssize_t count = (Py_ssize_t)(flagged_count & 0xFFFFFF); /* the high bits are flags */
    PyObject *entry = PyDict_GetItemWithError(originals, function), *notes = NULL;
    vectorcall *original = (vectorcall *)PyLong_AsVoidPtr(PyTuple_GetItem(entry, 0));
    long role = PyLong_AsLong(PyTuple_GetItem(entry, 1));
    if (living_leases) check_call(role, args, count, names ? PyTuple_Size(names) : 0);
    if (PyErr_Occurred()) return NULL; /* such as Ctrl-C, while a lease waits */
    if (count && role < TAKES_HANDLE && !(notes = notes_of(args[0], role))) PyErr_Clear();
    PyObject *result = original(function, args, flagged_count, names);
    if (!result && role <= SETS_PAIRS) lease_epoch++; /* it may have arguments that it forgot */
    if (result && role == TAKES_HANDLE) notes_of(result, role);
    if (notes && !(result && note_call(notes, role, args, count))) PyDict_Clear(notes);
    if (result && PyErr_Occurred()) Py_CLEAR(result); /* such as Ctrl-C, within `record` */
    Py_XDECREF(notes);
    return result;
}

static PyObject *bind(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "UUUO!OUO!O!", &notes_name, &stamp_name, &weak_name,
                          &PyFrozenSet_Type, &kept, &record, &lease_name, &PyType_Type,
                          &buffer_type, &PyType_Type, &kernel_type))
        return NULL;
    Py_INCREF(args); /* for good */
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"note_use", (PyCFunction)(void (*)(void))note_use, METH_FASTCALL, NULL},
    {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_presets", .m_methods = methods};

PyMODINIT_FUNC PyInit__presets(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *address = PyLong_FromVoidPtr((void *)trampoline);
    if (module && (add_lease_type(module) ||
                   PyModule_AddObjectRef(module, "originals", originals = PyDict_New()) ||
                   PyModule_AddObjectRef(module, "trampoline", address)))
        Py_CLEAR(module);
    Py_XDECREF(address);
    return module;
}
