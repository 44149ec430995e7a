/* Shares the tasks of planned jobs among threads, when threads would help. */
#ifndef NG_TEAM_H
#define NG_TEAM_H

#include "core.h"

/* `count` elements of one job, from position `start` in memory order. */
typedef struct {
    const ng_loops *loops;
    const ng_job *job;
    int64_t number, start, count;
    void *results;
} ng_task;

typedef struct {
    bool (*work)(const ng_task *task);
    bool stop_at_true, interruptible;
    void *results;
} ng_operation;

/* Returns whether any task returned true, or NG_INTERRUPTED. */
int ng_run(const ng_settings *settings, ng_operation operation, const ng_job *jobs, int64_t count,
           int64_t tasks);

#endif
