// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What every program has: the key for what a client dials, and a way to declare
// a map. src/dataplane/bpf/frontend.rs declares the same key.

#ifndef FRONTEND_H
#define FRONTEND_H

#include <linux/bpf.h>
#include <linux/if_ether.h>

#include <bpf/bpf_helpers.h>

enum { FAMILY_V4, FAMILY_V6 };

// In network order. An IPv4 address is followed by zeros.
union address {
  __u32 words[4];
  __u64 halves[2];
};

// A NodePort has an address of zeros.
struct frontend {
  union address address;
  __be16 port;
  __u8 protocol;
  __u8 family;
  __u32 padding;
};

#define MAP(name, map_type, key_type, value_type, entries, flags)              \
  struct {                                                                     \
    __uint(type, map_type);                                                    \
    __uint(key_size, sizeof(key_type));                                        \
    __uint(value_size, sizeof(value_type));                                    \
    __uint(max_entries, entries);                                              \
    __uint(map_flags, flags);                                                  \
  } name SEC(".maps")

#endif
