/* Devices that exist only on paper. They have a real back end's sizes, and keep a real device's
 * account, but their memory is an address that is never touched and their work is never done. */
#ifndef BS_FORECAST_PAPER_H
#define BS_FORECAST_PAPER_H

#include "backends/device.h"
#include "placement/rows.h"

/* It must not move, and needs no closing. */
typedef struct {
    bs_backend cpu, cuda;
    bs_device_budget budgets[BS_MAX_DEVICES + 1]; /* which serve as the engines */
    bs_device devices[BS_MAX_DEVICES + 1];        /* the one after the last is the host */
} bs_paper;

void bs_paper_draw(bs_paper *paper, const bs_device_budget *budgets, int count);

#endif
