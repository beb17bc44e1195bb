// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Matches a device against a task's `dev-deny` rules, for the LSM programs and for the cgroup
// programs.
#pragma once

#include "maps.h"

// The denied devices of each task.
HASH_MAP(file_policies, __u64, struct file_policy, MAX_TASKS);

// `type` is S_IFCHR or S_IFBLK, and `number` is a device number in the kernel's internal format.
static __always_inline bool denies_device(struct file_policy *policy, __u32 type, __u32 number,
                                          __u32 rights) {
    for (__u32 index = 0; index < MAX_DEV_RULES && index < policy->count; index++) {
        struct dev_rule *rule = &policy->rules[index];
        if (rule->type == type && (number & rule->mask) == rule->number && (rule->rights & rights))
            return true;
    }
    return false;
}
