/* What the hooks of _presets.c need of leases.c. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

extern PyObject *lease_name;
extern PyTypeObject *buffer_type, *kernel_type;
extern size_t living_leases, lease_epoch; /* a new epoch revokes them all */

int add_lease_type(PyObject *module);
void check_use(PyObject *thing, PyObject *queue);
void pass_lease(PyObject *kernel, PyObject *index, PyObject *value);
