/* A lease gives a buffer's block back to a free list when the buffer dies, unless it is revoked.
 * jit/runtime/allocation.py makes them. This is C since a finalizer in Python would swallow Ctrl-C.
 *
 * Under `lease_name` a buffer has its lease. A kernel has a dict of weak references to its
 * arguments' leases, by index, or None if it may be launched unseen. */
#include "leases.h"
#include <structmember.h>

PyObject *lease_name;
PyTypeObject *buffer_type, *kernel_type;
size_t living_leases, lease_epoch;
static PyObject *capacity_name, *refused_name;
static PyTypeObject *lease_type;

typedef struct {
    PyObject_HEAD
    PyObject *block; /* NULL once the lease is revoked */
    PyObject *home, *outcome, *fence, *weak_references;
    void *queue; /* only compared. The free list lives no longer than this does */
    size_t epoch;
} Lease;

static PyObject *lease_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *block, *queue, *home, *outcome, *fence;
    if (!PyArg_UnpackTuple(args, "Lease", 5, 5, &block, &queue, &home, &outcome, &fence))
        return NULL;
    Lease *lease = (Lease *)PyType_GenericAlloc(type, 0);
    if (!lease) return NULL;
    lease->block = Py_NewRef(block);
    lease->home = Py_NewRef(home);
    lease->outcome = Py_NewRef(outcome);
    lease->fence = Py_NewRef(fence);
    lease->queue = queue;
    lease->epoch = lease_epoch;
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
    int is_valid = lease->block && lease->epoch == lease_epoch;
    if (!PyList_SetItem(lease->outcome, 0, PyBool_FromLong(is_valid)) && is_valid)
        blocks = PyObject_CallNoArgs(lease->home);
    if (blocks && blocks != Py_None) give_back(blocks, lease->block);
    PyErr_Restore(kind, error, traceback); /* after an error of ours, the block is just freed */
    Py_XDECREF(blocks);
    Py_XDECREF(lease->block);
    Py_DECREF(lease->home);
    Py_DECREF(lease->outcome);
    Py_DECREF(lease->fence);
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

/* Waits first for the commands of the block's last owner, which only its own queue would follow. */
static void revoke_unless_on(PyObject *thing, PyObject *queue) {
    Lease *lease = (Lease *)thing;
    if (!thing || Py_TYPE(thing) != lease_type || lease->queue == queue || !lease->block) return;
    if (PyErr_Occurred()) return;
    Py_INCREF(thing);
    PyObject *fence = lease->fence;
    PyObject *waited = fence == Py_None ? Py_NewRef(fence) : PyObject_CallNoArgs(fence);
    if (waited) Py_CLEAR(lease->block);
    Py_XDECREF(waited);
    Py_DECREF(thing);
}

/* Revokes the lease of a buffer, or those of a kernel's arguments, unless it is for this queue. */
void check_use(PyObject *thing, PyObject *queue) {
    if (PyErr_Occurred()) return;
    PyObject *of_arguments = lease_entry(thing, kernel_type), *reference;
    revoke_unless_on(lease_entry(thing, buffer_type), queue);
    if (!of_arguments || !PyDict_Check(of_arguments)) return;
    Py_INCREF(of_arguments); /* freeing a block may run code that replaces it */
    Py_ssize_t at = 0;
    while (!PyErr_Occurred() && PyDict_Next(of_arguments, &at, NULL, &reference)) {
        PyObject *lease = PyObject_CallNoArgs(reference);
        revoke_unless_on(lease, queue);
        Py_XDECREF(lease);
    }
    Py_DECREF(of_arguments);
}

/* Has a kernel remember the lease of an argument. One that it cannot remember is revoked. */
void pass_lease(PyObject *kernel, PyObject *index, PyObject *value) {
    PyObject *lease = PyErr_Occurred() ? NULL : lease_entry(value, buffer_type), *reference = NULL;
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

static PyMemberDef lease_members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Lease, weak_references), READONLY, NULL}, {0}};
static PyType_Slot lease_slots[] = {
    {Py_tp_new, lease_new}, {Py_tp_dealloc, lease_dealloc}, {Py_tp_members, lease_members}, {0}};
static PyType_Spec lease_spec = {
    "cmdbuf.opencl._presets.Lease", sizeof(Lease), 0, Py_TPFLAGS_DEFAULT, lease_slots};

int add_lease_type(PyObject *module) {
    lease_type = (PyTypeObject *)PyType_FromSpec(&lease_spec);
    capacity_name = PyUnicode_InternFromString("capacity");
    refused_name = PyUnicode_InternFromString("refused");
    if (!capacity_name || !refused_name) return -1;
    return PyModule_AddObjectRef(module, "Lease", (PyObject *)lease_type);
}
