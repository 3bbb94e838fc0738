/* _core.Post: the courier's side of comm/post.h. */
#include "binding/binding.h"

static bs_post *post_of(PyObject *self) {
    return ((bs_py_post *)self)->post;
}

static PyObject *post_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)arguments, (void)keywords;
    bs_py_post *self = (bs_py_post *)type->tp_alloc(type, 0);
    const bs_status status = self ? bs_post_create(&self->post) : BS_OK;
    if (status == BS_OK) return (PyObject *)self;
    Py_DECREF(self);
    return bs_py_raise(status);
}

static void post_dealloc(PyObject *self) {
    bs_post_free(post_of(self));
    bs_py_free(self);
}

static PyObject *job_tuple(bs_post_job *job) {
    PyObject *letters = PyList_New(0);
    for (int i = 0; letters && i < job->count; i++) {
        const bs_parcel *p = &job->letters[i].parcel;
        bs_py_append(&letters,
                     Py_BuildValue("iNLii", (int)p->kind,
                                   PyMemoryView_FromMemory(p->data, p->bytes, PyBUF_WRITE),
                                   (long long)p->chunk, p->peer, job->letters[i].tag));
    }
    return letters ? Py_BuildValue("NiN", PyLong_FromVoidPtr(job), job->channel, letters) : NULL;
}

static PyObject *post_take(PyObject *self, PyObject *argument) {
    double seconds;
    if (!PyArg_Parse(argument, "d", &seconds)) return NULL;
    bs_post_news news;
    BS_PY_WITHOUT_GIL(news, bs_post_take(post_of(self), seconds));
    PyObject *jobs = PyList_New(0);
    for (bs_post_job *job = news.jobs; jobs && job; job = job->next)
        bs_py_append(&jobs, job_tuple(job));
    return jobs ? Py_BuildValue("Niid", jobs, news.waiters, news.busy_wires, news.noted_at) : NULL;
}

static PyObject *post_complete(PyObject *self, PyObject *number) {
    bs_post_job *job = PyLong_AsVoidPtr(number);
    if (!job) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "expected a job");
    bs_post_complete(post_of(self), job);
    Py_RETURN_NONE;
}

static PyObject *post_stop(PyObject *self, PyObject *argument) {
    const char *reason;
    if (!PyArg_Parse(argument, "s", &reason)) return NULL;
    bs_post_stop(post_of(self), reason);
    Py_RETURN_NONE;
}

static PyObject *post_reason(PyObject *self, PyObject *unused) {
    (void)unused;
    if (bs_post_check(post_of(self)) == BS_OK) Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(bs_message(), (Py_ssize_t)strlen(bs_message()), "replace");
}

static PyMethodDef methods[] = {
    {"take", post_take, METH_O, NULL},
    {"complete", post_complete, METH_O, NULL},
    {"stop", post_stop, METH_O, NULL},
    {"reason", post_reason, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)post_new},
    {Py_tp_dealloc, (void *)post_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_post_spec = {
    .name = "blockspread._core.Post",
    .basicsize = sizeof(bs_py_post),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
