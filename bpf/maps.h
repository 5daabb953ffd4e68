// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What the program and the daemon share. src/dataplane/early/bpf/layout.rs
// declares the same types, and the loader refuses a map whose sizes differ.

#ifndef MAPS_H
#define MAPS_H

#include "frontend.h"

// A guard is a list of refusals, and a refusal is a run of conditions that must
// all hold. A condition asks whether the source is inside or outside one set.
struct condition {
  __u32 set;
  __u16 pause;
  __u8 wants_inside;
  __u8 ends_refusal;
};

enum { MOST_CONDITIONS = 32 };

struct guard {
  __u32 service;
  // Tells it from the Service's other guards.
  __u32 number;
  __u16 pause;
  // It drops without asking whether the packet could be a reply.
  __u16 is_stateless;
  // They end before the first that names NO_SET.
  struct condition conditions[MOST_CONDITIONS];
};

enum { NO_SET = 0 };
// The sets that describe the node. They share one pause.
enum { SET_CLUSTER_SOURCES = 1, SET_OWN_ADDRESSES, SET_NODE_PORT_ADDRESSES };
enum { NODE_PAUSE = 0, PAUSES = 1024 };

// A set cuts the address space into stretches that are in turn inside and
// outside it. It is stored as a tree of pages, whose root has the number 0.
struct page_key {
  __u32 set;
  // Twice the page's number, plus the family.
  __u32 page;
};

enum { V4_PER_PAGE = 64, V6_PER_PAGE = 16, MOST_LEVELS = 6 };

struct v6_entry {
  __u64 high, low;
};

struct page {
  // The number of the page under the first entry, or 0 in a leaf.
  __u32 first_child;
  __u16 last_entry;
  // In a leaf: whether the first stretch is inside the set.
  __u16 starts_inside;
  // Where each stretch or child begins, in host order and ascending. The last
  // entry is repeated to fill the page.
  union {
    __u32 v4[V4_PER_PAGE];
    struct v6_entry v6[V6_PER_PAGE];
  };
};

// One Service's drops on one CPU.
struct drops {
  __u64 packets;
  __u64 bytes;
  // The allowances below were last renewed in this second.
  __u32 second;
  __u32 new_sources;
  __u32 samples[2];
};

struct source_key {
  union address address;
  __u32 service;
  __u32 family;
};

// A source that one Service has lately refused.
struct source {
  __u64 packets;
  // The generation in which that last happened, plus the guard's number. While
  // both are the same, so is the verdict, and no set need be searched.
  __u64 refused_by;
};

// A dropped packet, for the denial log. `struct packet` begins alike.
struct sample {
  struct source_key source;
  struct frontend dialled;
};

struct state {
  // It changes whenever a pause begins or ends, and is part of each flow's
  // hash, and of each remembered refusal.
  __u64 generation;
  __u32 second;
  __u16 samples_per_second;
  __u16 asks_conntrack;
};

static volatile struct state state;

MAP(frontends, BPF_MAP_TYPE_HASH, struct frontend, struct guard, 131072,
    BPF_F_NO_PREALLOC);
MAP(pages, BPF_MAP_TYPE_HASH, struct page_key, struct page, 131072,
    BPF_F_NO_PREALLOC);
// While an entry is not zero, the daemon is rewriting the guards and sets that
// name it, and they drop nothing.
MAP(pauses, BPF_MAP_TYPE_ARRAY, __u32, __u32, PAUSES, 0);
// Each interface's hardware address, by index. Only XDP needs it.
MAP(macs, BPF_MAP_TYPE_HASH, __u32, __u8[ETH_ALEN], 1024, BPF_F_NO_PREALLOC);
// By Service.
MAP(drops, BPF_MAP_TYPE_PERCPU_HASH, __u32, struct drops, 32768,
    BPF_F_NO_PREALLOC);
MAP(sources, BPF_MAP_TYPE_LRU_HASH, struct source_key, struct source, 8192, 0);
// Holds `sluice_tcx`, for the classic filter to hand its packets to.
MAP(while_alive, BPF_MAP_TYPE_PROG_ARRAY, __u32, __u32, 1, 0);

struct {
  __uint(type, BPF_MAP_TYPE_QUEUE);
  __uint(value_size, sizeof(struct sample));
  __uint(max_entries, 4096);
} samples SEC(".maps");

#endif
