/* BS_OP_HEAD_LOSS for every back end: the logits of a few hundred rows are built, turned into their
 * own gradient in place, and used up before the next rows. */
#ifndef BS_BACKENDS_HEAD_H
#define BS_BACKENDS_HEAD_H

#include "backends/device.h"

int64_t bs_head_scratch_bytes(const bs_device *device, const bs_launch *head);

bs_status bs_head_issue(bs_device *device, bs_crew *crew, const bs_launch *head);

#endif
