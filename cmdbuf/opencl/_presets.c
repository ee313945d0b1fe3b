/* Notes what PyOpenCL's native functions are given: a kernel's arguments, in a dict that the kernel
 * keeps, and each use of a leased buffer. presets.py puts `trampoline` in those functions'
 * vectorcall slots, and describes the notes. This is C because every launch of the process comes
 * through it, and because a finalizer in Python would swallow Ctrl-C. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <structmember.h>

typedef PyObject *vectorcall(PyObject *, PyObject *const *, size_t, PyObject *);
enum role {
    SETS_ONE, SETS_PAIRS, SETS_TRIPLES, SETS_ALL, SETS_OTHER, GIVES_HANDLE, TAKES_HANDLE,
    ENQUEUES, EXPOSES, EXPOSES_ANY
};

static PyObject *originals; /* an address and a role, by function */
static PyObject *notes_name, *stamp_name, *weak_name, *kept, *record; /* see _presets.pyi */
static PyObject *lease_name, *capacity_name, *refused_name;
static PyTypeObject *buffer_type, *kernel_type, *lease_type;

/* Leases. Under `lease_name` a buffer has its lease. A kernel has a dict of weak references to its
 * arguments' leases, by index, or None if it may be launched unseen. */

typedef struct {
    PyObject_HEAD
    PyObject *block; /* NULL once the lease is revoked */
    PyObject *home, *outcome, *weak_references;
    void *queue; /* only compared. The free list lives no longer than this does */
    size_t epoch;
} Lease;

static size_t living_leases, epoch; /* a new epoch revokes them all */

static PyObject *lease_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *block, *queue, *home, *outcome;
    if (!PyArg_UnpackTuple(args, "Lease", 4, 4, &block, &queue, &home, &outcome)) return NULL;
    Lease *lease = (Lease *)PyType_GenericAlloc(type, 0);
    if (!lease) return NULL;
    lease->block = Py_NewRef(block);
    lease->home = Py_NewRef(home);
    lease->outcome = Py_NewRef(outcome);
    lease->queue = queue;
    lease->epoch = epoch;
    living_leases++;
    return (PyObject *)lease;
}

/* Appends a block to a free list if that has room, and else counts it as refused. */
static void give_back(PyObject *blocks, PyObject *block) {
    PyObject *capacity = PyObject_GetAttr(blocks, capacity_name), *refused = NULL, *more = NULL;
    if (capacity && PyList_Size(blocks) < PyLong_AsSsize_t(capacity))
        PyList_Append(blocks, block);
    else if (capacity && (refused = PyObject_GetAttr(blocks, refused_name)) &&
             (more = PyLong_FromSsize_t(PyLong_AsSsize_t(refused) + 1)))
        PyObject_SetAttr(blocks, refused_name, more);
    Py_XDECREF(capacity);
    Py_XDECREF(refused);
    Py_XDECREF(more);
}

static void lease_dealloc(PyObject *self) {
    Lease *lease = (Lease *)self;
    PyObject *kind, *error, *traceback, *blocks = NULL;
    PyErr_Fetch(&kind, &error, &traceback);
    if (lease->weak_references) PyObject_ClearWeakRefs(self);
    int is_valid = lease->block && lease->epoch == epoch;
    if (!PyList_SetItem(lease->outcome, 0, PyBool_FromLong(is_valid)) && is_valid)
        blocks = PyObject_CallNoArgs(lease->home);
    if (blocks && blocks != Py_None) give_back(blocks, lease->block);
    PyErr_Restore(kind, error, traceback); /* after an error of ours, the block is just freed */
    Py_XDECREF(blocks);
    Py_XDECREF(lease->block);
    Py_DECREF(lease->home);
    Py_DECREF(lease->outcome);
    living_leases--;
    PyObject_Free(self);
    Py_DECREF(lease_type);
}

/* Returns a borrowed reference to what an object of this type has under `lease_name`, or NULL. */
static PyObject *lease_entry(PyObject *thing, PyTypeObject *type) {
    if (!PyObject_TypeCheck(thing, type)) return NULL;
    PyObject *own = PyObject_GenericGetDict(thing, NULL);
    PyObject *entry = own ? PyDict_GetItemWithError(own, lease_name) : NULL;
    Py_XDECREF(own);
    return entry;
}

static void revoke_unless_on(PyObject *lease, PyObject *queue) {
    if (lease && Py_TYPE(lease) == lease_type && ((Lease *)lease)->queue != queue)
        Py_CLEAR(((Lease *)lease)->block);
}

/* Revokes the lease of a buffer, or those of a kernel's arguments, unless it is for this queue. */
static void check_use(PyObject *thing, PyObject *queue) {
    PyObject *of_arguments = lease_entry(thing, kernel_type), *reference;
    revoke_unless_on(lease_entry(thing, buffer_type), queue);
    if (!of_arguments || !PyDict_Check(of_arguments)) return;
    Py_INCREF(of_arguments); /* freeing a block may run code that replaces it */
    for (Py_ssize_t at = 0; PyDict_Next(of_arguments, &at, NULL, &reference);) {
        PyObject *lease = PyObject_CallNoArgs(reference);
        revoke_unless_on(lease, queue);
        Py_XDECREF(lease);
    }
    Py_DECREF(of_arguments);
}

/* Has a kernel remember the lease of an argument. One that it cannot remember is revoked. */
static void pass_lease(PyObject *kernel, PyObject *index, PyObject *value) {
    PyObject *lease = lease_entry(value, buffer_type), *reference = NULL;
    if (!lease) return;
    PyObject *known = Py_XNewRef(lease_entry(kernel, kernel_type));
    if (!known && (known = PyDict_New()) && PyObject_GenericSetAttr(kernel, lease_name, known))
        Py_CLEAR(known);
    if (known && PyDict_Check(known) && PyLong_CheckExact(index))
        reference = PyWeakref_NewRef(lease, NULL);
    if (!reference || PyDict_SetItem(known, index, reference)) revoke_unless_on(lease, NULL);
    Py_XDECREF(known);
    Py_XDECREF(reference);
}

/* Revokes the leases that a call may take off their queue. Its arguments include the named ones. */
static void check_call(long role, PyObject *const *args, Py_ssize_t count, Py_ssize_t named) {
    if (role == SETS_ONE && count == 3) {
        pass_lease(args[0], args[1], args[2]);
    } else if (role == SETS_PAIRS && count == 2 && PyTuple_Check(args[1])) {
        for (Py_ssize_t at = 1; at < PyTuple_Size(args[1]); at += 2)
            pass_lease(args[0], PyTuple_GetItem(args[1], at - 1), PyTuple_GetItem(args[1], at));
    } else if (role == EXPOSES_ANY) {
        epoch++;
    } else if (role == SETS_ONE || role >= GIVES_HANDLE) {
        PyObject *queue = role == ENQUEUES && count ? args[0] : NULL;
        for (Py_ssize_t at = 0; at < count + named; at++) check_use(args[at], queue);
    }
    if (PyErr_Occurred()) { /* there was no memory */
        PyErr_Clear();
        epoch++;
    }
}

static PyObject *note_use(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "note_use takes two arguments");
    check_use(args[0], args[1]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Kernels' arguments. */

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
    if (count && role < TAKES_HANDLE && !(notes = notes_of(args[0], role))) PyErr_Clear();
    PyObject *result = original(function, args, flagged_count, names);
    if (!result && role <= SETS_PAIRS) epoch++; /* it may still have arguments that it forgot */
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

static PyMemberDef lease_members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Lease, weak_references), READONLY, NULL}, {0}};
static PyType_Slot lease_slots[] = {
    {Py_tp_new, lease_new}, {Py_tp_dealloc, lease_dealloc}, {Py_tp_members, lease_members}, {0}};
static PyType_Spec lease_spec = {
    "cmdbuf.opencl._presets.Lease", sizeof(Lease), 0, Py_TPFLAGS_DEFAULT, lease_slots};
static PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"note_use", (PyCFunction)(void (*)(void))note_use, METH_FASTCALL, NULL},
    {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_presets", .m_methods = methods};

PyMODINIT_FUNC PyInit__presets(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *address = PyLong_FromVoidPtr((void *)trampoline);
    lease_type = (PyTypeObject *)PyType_FromSpec(&lease_spec);
    capacity_name = PyUnicode_InternFromString("capacity");
    refused_name = PyUnicode_InternFromString("refused");
    if (module && (!capacity_name || !refused_name ||
                   PyModule_AddObjectRef(module, "Lease", (PyObject *)lease_type) ||
                   PyModule_AddObjectRef(module, "originals", originals = PyDict_New()) ||
                   PyModule_AddObjectRef(module, "trampoline", address)))
        Py_CLEAR(module);
    Py_XDECREF(address);
    return module;
}
