/* Declarations that the files of the extension module share. The module is private to
 * python/blockspread, which checks users' arguments. _core.pyi describes each call.
 *
 * The GIL is released around all real work, and no worker thread ever touches Python. */
#ifndef BS_BINDING_BINDING_H
#define BS_BINDING_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL bs_numpy_api
#ifndef BS_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "backends/transfer.h"
#include "base/sizes.h"
#include "dry_run/meta_devices.h"
#include "graph/graph.h"
#include "models/config.h"
#include "pipeline/state/placed_model.h"
#include "pipeline/step/trace.h"
#include "placement/rows.h"

typedef struct {
    PyTypeObject *tensor_type, *device_type, *graph_type, *placed_model_type, *request_queue_type,
        *scope_type, *link_type;
} bs_py_state;

extern PyType_Spec bs_py_tensor_spec, bs_py_device_spec, bs_py_graph_spec, bs_py_placed_model_spec,
    bs_py_request_queue_spec, bs_py_scope_spec, bs_py_link_spec;

/* None of the types can be subclassed, so an object's own type leads to the module. */
static inline bs_py_state *bs_py_state_of(PyObject *object) {
    return PyType_GetModuleState(Py_TYPE(object));
}

/* binding.c */

/* Raises the exception for a failure, unless one is pending already, and returns NULL. */
PyObject *bs_py_raise(bs_status status);

/* None for BS_OK; otherwise as bs_py_raise. */
PyObject *bs_py_none_or_raise(bs_status status);

/* After a call that ran ops and returned `status`, warns about each fast kernel that has failed its
 * self-test. Returns `status`, or BS_INTERRUPTED with the exception set if a warning raised one. */
bs_status bs_py_warn_of_fallbacks(bs_status status);

/* Frees an object of a heap type, once its own fields have been released. */
void bs_py_free(PyObject *object);

/* A section of work without the GIL. On the main thread, `interrupt` runs Python's signal handlers
 * so that Ctrl-C gets through, and the thread watches that interrupt during the section. */
typedef struct {
    PyThreadState *thread;
    bs_interrupt watch;
    const bs_interrupt *interrupt, *outer;
} bs_py_unlocked;

void bs_py_unlock(bs_py_unlocked *unlocked);
void bs_py_lock(bs_py_unlocked *unlocked);

/* Takes the GIL briefly within such a section. The Python code may call the core, which must not
 * then ask for the GIL again, so the thread watches no interrupt until bs_py_leave_python. */
const bs_interrupt *bs_py_enter_python(bs_py_unlocked *unlocked);
void bs_py_leave_python(bs_py_unlocked *unlocked, const bs_interrupt *watched);

/* Sets `status` to the result of `call`, which is made without the GIL. */
#define BS_PY_WITHOUT_GIL(status, call)                                                            \
    do {                                                                                           \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        (status) = (call);                                                                         \
        PyEval_RestoreThread(thread_);                                                             \
    } while (0)

/* Makes a call that cannot fail, without the GIL. */
#define BS_PY_COMPUTE(call)                                                                        \
    do {                                                                                           \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        (call);                                                                                    \
        PyEval_RestoreThread(thread_);                                                             \
    } while (0)

/* Like BS_PY_WITHOUT_GIL, for a call that Ctrl-C may stop. */
#define BS_PY_INTERRUPTIBLY(status, call)                                                          \
    do {                                                                                           \
        bs_py_unlocked unlocked_;                                                                  \
        bs_py_unlock(&unlocked_);                                                                  \
        (status) = (call);                                                                         \
        bs_py_lock(&unlocked_);                                                                    \
    } while (0)

/* Reads a sequence of at most `most` integers, and returns how many, or -1 with an exception. */
int bs_py_read_integers(int64_t *values, PyObject *sequence, int most);

/* Reads a member of an enum whose values lie in [0, count). False with an exception. */
bool bs_py_read_enum(int *value, PyObject *member, int count);

/* Reads exactly `count` integers in [0, limit) into a new array. NULL with an exception. */
int *bs_py_read_indices(PyObject *sequence, int count, int limit);

PyObject *bs_py_integer_tuple(const int64_t *values, int count);
PyObject *bs_py_index_list(const int *indices, int count);

/* Appends `item`, which may be NULL, and steals its reference. On failure it clears `*list`. */
void bs_py_append(PyObject **list, PyObject *item);

/* The array itself, if it is C-contiguous, aligned and of this type. NULL with an exception. */
PyArrayObject *bs_py_plain_array(PyObject *object, int type);

/* Python's number for a schedule is a bs_schedule_kind, or BS_PY_AUTO. */
enum { BS_PY_AUTO = -1 };

static inline bs_schedule_kind bs_py_schedule_kind(int number) {
    return number == BS_PY_AUTO ? BS_1F1B : (bs_schedule_kind)number;
}

/* An "O&" converter from a dtype's name to a bs_dtype. */
int bs_py_to_dtype(PyObject *name, void *dtype);
int bs_py_to_quantized_dtype(PyObject *name, void *dtype);

/* constants.c */

/* Adds the enums and constants to the module. Returns 0, or -1 with an exception. */
int bs_py_add_constants(PyObject *module);

/* view.c, tensor.c, dlpack.c */

enum { BS_MAX_RANK = 16, BS_LARGEST_CORE_NUMBER = 1 << 16 };

typedef struct {
    void *data; /* the first element */
    bs_memory memory;
    bs_dtype dtype;
    int rank;
    int64_t shape[BS_MAX_RANK], strides[BS_MAX_RANK]; /* in elements */
} bs_view;

/* A view, and the buffer or the Python object that keeps its memory alive. */
typedef struct {
    PyObject ob_base;
    bs_view view;
    bs_buffer *buffer;
    PyObject *owner;
} bs_py_tensor;

/* Sets row-major strides, and returns the bytes that the view then covers. */
int64_t bs_view_make_compact(bs_view *view);

/* The view's bytes, or -1 unless it is aligned, row-major and without gaps. */
int64_t bs_view_compact_bytes(const bs_view *view);

/* Takes references of its own to `buffer` and `owner`, either of which may be NULL. */
PyObject *bs_py_tensor_new(const bs_py_state *state, const bs_view *view, bs_buffer *buffer,
                           PyObject *owner);

/* The view of a compact float Tensor on the host, and its element count; or NULL, with an error. */
const bs_view *bs_py_host_floats(int64_t *count, PyObject *module, PyObject *tensor);

PyObject *bs_py_wrap(PyObject *module, PyObject *arguments);
PyObject *bs_py_to_float32(PyObject *module, PyObject *tensor);
PyObject *bs_py_to_half(PyObject *module, PyObject *arguments);
PyObject *bs_py_copy(PyObject *module, PyObject *arguments);
PyObject *bs_py_from_capsule(PyObject *module, PyObject *capsule);
PyObject *bs_py_to_capsule(PyObject *self, PyObject *arguments);

/* quantize.c */

PyObject *bs_py_row_bytes(PyObject *module, PyObject *arguments);
PyObject *bs_py_phase_offset(PyObject *module, PyObject *arguments);
PyObject *bs_py_levels(PyObject *module, PyObject *name);
PyObject *bs_py_quantize(PyObject *module, PyObject *arguments);
PyObject *bs_py_round_scales(PyObject *module, PyObject *object);
PyObject *bs_py_pack(PyObject *module, PyObject *tuple);
PyObject *bs_py_unpack(PyObject *module, PyObject *arguments);
PyObject *bs_py_dequantize(PyObject *module, PyObject *arguments);

/* packing.c */

PyObject *bs_py_pack_sequences(PyObject *module, PyObject *arguments);

/* device.c, launch.c */

typedef struct {
    PyObject ob_base;
    bs_device *device;
} bs_py_device;

/* An "O&" converter from a _core.DeviceKind to a bs_device_kind. */
int bs_py_to_device_kind(PyObject *number, void *kind);

PyObject *bs_py_device_run(PyObject *self, PyObject *arguments);

/* "O&" converters from an op's name to a bs_op_kind, and from a dict to a zeroed bs_op_settings. */
int bs_py_to_op_kind(PyObject *name, void *kind);
int bs_py_to_settings(PyObject *dictionary, void *settings);

/* config.c */

/* Copies a dict into a tree of fields. Returns 0, or -1 with an exception. */
int bs_py_read_config(bs_field *config, PyObject *dictionary);
void bs_py_free_config(bs_field config);

/* The value of a field that is not a list or an object. An absent field gives Ellipsis. */
PyObject *bs_py_scalar(bs_field field);

/* family.c */

PyObject *bs_py_families(PyObject *module, PyObject *unused);
PyObject *bs_py_read_model(PyObject *module, PyObject *arguments);
PyObject *bs_py_fill_sinusoids(PyObject *module, PyObject *arguments);

/* An "O&" converter from read_model's capsule to a borrowed bs_model pointer. */
int bs_py_to_model(PyObject *capsule, void *model);

/* graph.c */

typedef struct {
    PyObject ob_base;
    bs_graph *graph;
} bs_py_graph;

/* planning.c */

PyObject *bs_py_graph_find_placement(PyObject *self, PyObject *arguments);
PyObject *bs_py_graph_find_faster(PyObject *self, PyObject *arguments);
PyObject *bs_py_graph_find_slowdowns(PyObject *self, PyObject *arguments);
PyObject *bs_py_graph_find_fitting(PyObject *self, PyObject *arguments);
PyObject *bs_py_graph_place_weights(PyObject *self, PyObject *arguments);
PyObject *bs_py_graph_nccl_bytes(PyObject *self, PyObject *arguments);

/* An "O&" converter from a _core.Balance to a bs_balance. */
int bs_py_to_balance(PyObject *number, void *balance);

/* Returns how many specs the tuple holds, or -1 with an exception. */
int bs_py_read_specs(bs_device_spec *specs, PyObject *tuple);

/* foreign.c */

PyObject *bs_py_place_units(PyObject *module, PyObject *arguments);
PyObject *bs_py_count_held(PyObject *module, PyObject *arguments);
PyObject *bs_py_schedule_actions(PyObject *module, PyObject *arguments);
PyObject *bs_py_pin_openmp_threads(PyObject *module, PyObject *arguments);

/* request_queue.c */

typedef struct {
    PyObject ob_base;
    bs_request_queue *request_queue;
} bs_py_request_queue;

/* guard.c, placed_model.c, param_buffers.c, mesh.c, step.c, generate.c */

typedef struct {
    PyObject ob_base;
    bs_placed_model *placed; /* NULL once closed */
    PyObject *graph, *devices, *host, *mesh;
    bs_meta_devices *meta; /* the other processes' devices */
    bool busy;
} bs_py_placed_model;

/* Claims the placed model for one call, or raises and returns NULL. bs_py_placed_model_leave ends
 * the call. */
bs_placed_model *bs_py_placed_model_enter(PyObject *self);
void bs_py_placed_model_leave(PyObject *self);

/* Ends a call that returns None. */
PyObject *bs_py_placed_model_leave_with(PyObject *self, bs_status status);

PyObject *bs_py_placed_model_vacate(PyObject *self, PyObject *unused);
PyObject *bs_py_placed_model_take_over(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_read(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_write(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_refine(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_shard_ranges(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_allocate(PyObject *self, PyObject *number);
PyObject *bs_py_placed_model_add_param_buffer(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_mark_incomplete(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_additions(PyObject *self, PyObject *unused);
PyObject *bs_py_placed_model_free_param_buffer(PyObject *self, PyObject *number);
PyObject *bs_py_placed_model_updates(PyObject *self, PyObject *arguments);

/* On entry, `devices` and `mesh->device_count` describe this process's devices. This fills in the
 * rest of `mesh`, and adds meta devices so that `devices` lists the whole pipeline. Returns the
 * pipeline's device count, or -1 with an exception. */
int bs_py_read_mesh(bs_mesh *mesh, bs_device **devices, bs_py_placed_model *self, PyObject *tuple);

PyObject *bs_py_placed_model_connect(PyObject *self, PyObject *arguments);
PyObject *bs_py_placed_model_is_disconnected(PyObject *self, PyObject *unused);
PyObject *bs_py_load_nccl(PyObject *module, PyObject *argument);
PyObject *bs_py_new_nccl_id(PyObject *module, PyObject *unused);

/* An "O&" converter from a tuple of arrays to a zeroed bs_padded_batch, for a model that does
 * not pool. */
int bs_py_to_batch(PyObject *tuple, void *result);

enum { BS_PY_TRACE_NOTHING, BS_PY_TRACE_PASSES, BS_PY_TRACE_OPS }; /* _core.TraceDetail */
/* Readies a trace for each device. Returns them, or NULL if `detail` asks for nothing. */
bs_trace *bs_py_open_traces(bs_trace traces[BS_MAX_DEVICES], int detail);
PyObject *bs_py_placed_model_measure_peaks(PyObject *self, PyObject *unused);
/* Frees the traces, and returns a list of their passes and a list of their ops. If `status` is a
 * failure, it raises that. */
PyObject *bs_py_collect_spans(bs_trace *traces, const bs_placed_model *placed, bs_status status);
PyObject *bs_py_placed_model_generate(PyObject *self, PyObject *arguments, PyObject *keywords);
PyObject *bs_py_placed_model_generate_batch(PyObject *self, PyObject *arguments,
                                            PyObject *keywords);
PyObject *bs_py_placed_model_step(PyObject *self, PyObject *arguments, PyObject *keywords);
PyObject *bs_py_placed_model_update(PyObject *self, PyObject *arguments, PyObject *keywords);

/* A function with any of the calling conventions, for a PyMethodDef. */
#define BS_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
