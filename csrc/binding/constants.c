/* The core's enums and constants, as attributes of _core, so that Python copies none of them. */
#include "binding/binding.h"

#include "base/quantized_rows.h"
#include "comm/communicator.h"
#include "comm/nccl.h"
#include "generate/generate.h"
#include "placement/search.h"
#include "train/optimizer.h"

typedef struct {
    const char *name; /* NULL ends a list */
    long long value;
} constant;

static const constant CONSTANTS[] = {
    {"BLOCK_WEIGHTS", BS_BLOCK_WEIGHTS},   {"IGNORED_LABEL", BS_IGNORED_LABEL},
    {"LAST_DEVICE", BS_LAST_DEVICE},       {"MAX_DEVICES", BS_MAX_DEVICES},
    {"NCCL_ID_BYTES", sizeof(bs_nccl_id)}, {"NO_BUFFER", BS_NO_BUFFER},
    {"SIZE_LIMIT", BS_SIZE_LIMIT},         {0},
};

static const constant CONFIG_LIMITS[] = {
    {"MAX_CLASSES", BS_MAX_CLASSES},     {"MAX_DISTANCE", BS_MAX_DISTANCE},
    {"MAX_HEADS", BS_MAX_HEADS},         {"MAX_LAYERS", BS_MAX_LAYERS},
    {"MAX_POSITIONS", BS_MAX_POSITIONS}, {"MAX_VOCABULARY", BS_MAX_VOCABULARY},
    {"MAX_WIDTH", BS_MAX_WIDTH},         {0},
};

static const constant ACTIVATIONS[] = {
    {"RELU", BS_RELU}, {"GELU_ERF", BS_GELU_ERF}, {"GELU_TANH", BS_GELU_TANH},
    {"SILU", BS_SILU}, {"TANH", BS_TANH},         {0},
};

static const constant BALANCES[] = {
    {"TIME", BS_BALANCE_TIME},
    {"MEMORY", BS_BALANCE_MEMORY},
    {"LOW_FIRST", BS_BALANCE_LOW_FIRST},
    {"SEQUENTIAL", BS_BALANCE_SEQUENTIAL},
    {"OVERFLOW", BS_BALANCE_OVERFLOW},
    {"V_SHAPE", BS_BALANCE_V_SHAPE},
    {0},
};

static const constant BEAM_STOPPINGS[] = {
    {"WHEN_UNLIKELY", BS_STOP_WHEN_UNLIKELY},
    {"WHEN_FULL", BS_STOP_WHEN_FULL},
    {"WHEN_IMPOSSIBLE", BS_STOP_WHEN_IMPOSSIBLE},
    {0},
};

static const constant LOSSES[] = {
    {"CROSS_ENTROPY", BS_CROSS_ENTROPY},
    {"SQUARED_ERROR", BS_SQUARED_ERROR},
    {"BINARY_CROSS_ENTROPY", BS_BINARY_CROSS_ENTROPY},
    {0},
};

static const constant BUFFERS[] = {
    {"WEIGHTS", BS_BUFFER_WEIGHTS},
    {"GRADIENTS", BS_BUFFER_GRADIENTS},
    {"MASTERS", BS_BUFFER_MASTERS},
    {"FIRST_STATE", BS_FIRST_STATE_BUFFER},
    {0},
};

static const constant COMM_OPS[] = {
    {"SEND", BS_COMM_SEND},
    {"RECEIVE", BS_COMM_RECEIVE},
    {"ALL_REDUCE", BS_COMM_ALL_REDUCE},
    {"REDUCE_SCATTER", BS_COMM_REDUCE_SCATTER},
    {"ALL_GATHER", BS_COMM_ALL_GATHER},
    {0},
};

static const constant DEVICE_KINDS[] = {
    {"CPU", BS_DEVICE_CPU},
    {"CUDA", BS_DEVICE_CUDA},
    {0},
};

static const constant PHASES[] = {
    {"FORWARD", BS_FORWARD},
    {"BACKWARD", BS_BACKWARD},
    {"WEIGHTS", BS_WEIGHTS},
    {0},
};

static const constant SCHEDULES[] = {
    {"AUTO", BS_PY_AUTO},
    {"NAIVE", BS_NAIVE},
    {"GPIPE", BS_GPIPE},
    {"ONE_F_ONE_B", BS_1F1B},
    {"ZERO_BUBBLE", BS_ZERO_BUBBLE},
    {0},
};

static const constant TRACE_DETAILS[] = {
    {"NOTHING", BS_PY_TRACE_NOTHING},
    {"PASSES", BS_PY_TRACE_PASSES},
    {"OPS", BS_PY_TRACE_OPS},
    {0},
};

static const struct {
    const char *name;
    const constant *members;
} ENUMS[] = {
    {"Activation", ACTIVATIONS},
    {"Balance", BALANCES},
    {"BeamStopping", BEAM_STOPPINGS},
    {"Buffer", BUFFERS},
    {"Loss", LOSSES},
    {"CommOp", COMM_OPS},
    {"DeviceKind", DEVICE_KINDS},
    {"Phase", PHASES},
    {"Schedule", SCHEDULES},
    {"TraceDetail", TRACE_DETAILS},
};

/* Steals the reference to `value`, which may be NULL with an exception set. */
static int add_value(PyObject *module, const char *name, PyObject *value) {
    const int result = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return result;
}

/* Makes an enum.IntEnum. Its __module__ is set to `module`, so that its members can be pickled. */
static PyObject *new_enum(PyObject *module, const char *name, const constant *members) {
    PyObject *pairs = PyList_New(0);
    for (const constant *member = members; pairs && member->name; member++)
        bs_py_append(&pairs, Py_BuildValue("sL", member->name, member->value));
    PyObject *library = pairs ? PyImport_ImportModule("enum") : NULL;
    PyObject *type = library ? PyObject_CallMethod(library, "IntEnum", "sO", name, pairs) : NULL;
    PyObject *home = type ? PyModule_GetNameObject(module) : NULL;
    if (!home || PyObject_SetAttrString(type, "__module__", home) < 0) Py_CLEAR(type);
    Py_XDECREF(home);
    Py_XDECREF(library);
    Py_XDECREF(pairs);
    return type;
}

static PyObject *phase_names(void) {
    return Py_BuildValue("sss", bs_phase_span_name(BS_FORWARD), bs_phase_span_name(BS_BACKWARD),
                         bs_phase_span_name(BS_WEIGHTS));
}

static int add_integers(PyObject *module, const constant *constants) {
    for (const constant *each = constants; each->name; each++)
        if (add_value(module, each->name, PyLong_FromLongLong(each->value)) < 0) return -1;
    return 0;
}

int bs_py_add_constants(PyObject *module) {
    if (add_integers(module, CONSTANTS) < 0 || add_integers(module, CONFIG_LIMITS) < 0 ||
        add_value(module, "MAX_NUMBER", PyLong_FromDouble(BS_MAX_NUMBER)) < 0)
        return -1;
    for (int i = 0; i < BS_COUNT_OF(ENUMS); i++)
        if (add_value(module, ENUMS[i].name, new_enum(module, ENUMS[i].name, ENUMS[i].members)) < 0)
            return -1;
    if (add_value(module, "PHASE_NAMES", phase_names()) < 0) return -1;
    return add_value(module, "ACTIVATION_MARGIN", PyFloat_FromDouble(BS_ACTIVATION_MARGIN));
}
