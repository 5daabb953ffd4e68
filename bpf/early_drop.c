// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Drops, at tc or XDP, packets that the nftables guard would drop later.
// nftables is the authority, so any doubt is settled by passing the packet on.

#include "flows.h"
#include "maps.h"
#include "packet.h"
#include "sets.h"

#include <linux/errno.h>
#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

// The kernel lets only a GPL-compatible program ask conntrack.
char program_license[] SEC("license") = "GPL";

// A flood from forged sources must not spend its time on the `sources` map.
enum { NEW_SOURCES_PER_SECOND = 64 };

// Conntrack can be asked about its default zone only, so it is asked no more
// once a connection has been seen in another. The daemon writes `state` whole,
// so this has a section of its own.
static volatile __u32 has_zones SEC(".bss.zones");

// No helpers have these numbers. The loader turns each such call into one of
// the kernel function of that name, or into `r0 = 0` if the kernel has none.
typedef void *lookup_function(void *context, struct bpf_sock_tuple *tuple,
                              __u32 tuple_size, struct lookup_options *options,
                              __u32 options_size);
static lookup_function *const bpf_skb_ct_lookup = (void *)0x51c0001;
static lookup_function *const bpf_xdp_ct_lookup = (void *)0x51c0002;
static void (*const bpf_ct_release)(void *entry) = (void *)0x51c0003;

static __always_inline bool is_paused(struct scratch *scratch, __u32 pause) {
  scratch->index = pause;
  const __u32 *count = bpf_map_lookup_elem(&pauses, &anew(scratch)->index);
  return !count || *count != 0;
}

static __always_inline const struct guard *find_guard(struct scratch *scratch) {
  const struct guard *guard =
      bpf_map_lookup_elem(&frontends, &anew(scratch)->packet.dialled);
  if (guard) {
    return guard;
  }
  scratch = anew(scratch);
  scratch->node_port = scratch->packet.dialled;
  scratch->node_port.address = (union address){};
  guard = bpf_map_lookup_elem(&frontends, &anew(scratch)->node_port);
  return guard && membership(SET_NODE_PORT_ADDRESSES, DESTINATION) == INSIDE
             ? guard
             : NULL;
}

static __always_inline bool refuses(const struct guard *guard,
                                    struct scratch *scratch) {
  bool meets_all = true;
#pragma unroll
  for (int index = 0; index < MOST_CONDITIONS; index++) {
    const struct condition *condition = &guard->conditions[index];
    if (condition->set == NO_SET) {
      break;
    }
    meets_all = meets_all &&
                membership(condition->set, SOURCE) == condition->wants_inside &&
                !is_paused(scratch, condition->pause);
    if (condition->ends_refusal) {
      if (meets_all) {
        return true;
      }
      meets_all = true;
    }
  }
  return false;
}

static __always_inline bool has_refused_before(const struct guard *guard,
                                               struct scratch *scratch) {
  scratch->packet.source.service = guard->service;
  scratch->first_drop = (struct source){1, scratch->generation + guard->number};
  const struct source *source =
      bpf_map_lookup_elem(&sources, &anew(scratch)->packet.source);
  // Before Linux 6.17, it takes CAP_PERFMON to test a pointer for NULL twice.
  scratch->is_source_known = false;
  if (!source) {
    return false;
  }
  anew(scratch)->is_source_known = true;
  return source->refused_by == scratch->first_drop.refused_by;
}

// Whether conntrack says that it has no entry for the packet.
static __always_inline bool is_unknown_flow(void *context, enum hook hook,
                                            struct scratch *scratch) {
  const struct packet *packet = &scratch->packet;
  struct bpf_sock_tuple *tuple = &anew(scratch)->tuple;
  struct lookup_options *options = &anew(scratch)->lookup;
  lookup_function *look_up =
      hook == XDP ? bpf_xdp_ct_lookup : bpf_skb_ct_lookup;
  *options = (struct lookup_options){.netns_id = BPF_F_CURRENT_NETNS,
                                     .protocol = packet->dialled.protocol};
  void *entry = NULL;
  if (packet->dialled.family == FAMILY_V4) {
    tuple->ipv4.saddr = packet->source.address.words[0];
    tuple->ipv4.daddr = packet->dialled.address.words[0];
    tuple->ipv4.sport = packet->source_port;
    tuple->ipv4.dport = packet->dialled.port;
    entry =
        look_up(context, tuple, sizeof(tuple->ipv4), options, sizeof(*options));
  } else {
    *(union address *)tuple->ipv6.saddr = packet->source.address;
    *(union address *)tuple->ipv6.daddr = packet->dialled.address;
    tuple->ipv6.sport = packet->source_port;
    tuple->ipv6.dport = packet->dialled.port;
    entry =
        look_up(context, tuple, sizeof(tuple->ipv6), options, sizeof(*options));
  }
  if (entry) {
    bpf_ct_release(entry);
    return false;
  }
  return options->error == -ENOENT;
}

static __always_inline bool may_be_reply(void *context, enum hook hook,
                                         const struct guard *guard,
                                         struct scratch *scratch) {
  if (scratch->packet.is_bare_syn ||
      (guard->is_stateless &&
       membership(SET_OWN_ADDRESSES, DESTINATION) == OUTSIDE)) {
    return false;
  }
  return !state.asks_conntrack || has_zones ||
         !is_unknown_flow(context, hook, anew(scratch));
}

// A frame for another host may be bridged, and never meet our rules.
static __always_inline bool is_for_this_host(void *context, enum hook hook,
                                             struct scratch *scratch) {
  if (hook == TCX) {
    const struct __sk_buff *buffer = context;
    return buffer->pkt_type == PACKET_HOST && !buffer->vlan_present;
  }
  const struct xdp_md *buffer = context;
  scratch->index = buffer->ingress_ifindex;
  const __u16 *own = bpf_map_lookup_elem(&macs, &anew(scratch)->index);
  const __u16 *sought = (const void *)(long)buffer->data;
  return own && (const void *)(sought + 3) <= (void *)(long)buffer->data_end &&
         sought[0] == own[0] && sought[1] == own[1] && sought[2] == own[2];
}

// Counts the packet. One that cannot be counted here is left for nftables to
// drop and count.
static __always_inline bool record(struct scratch *scratch) {
  const struct packet *packet = &scratch->packet;
  struct drops *total =
      bpf_map_lookup_elem(&drops, &anew(scratch)->packet.source.service);
  if (!total) {
    scratch->no_drops = (struct drops){};
    bpf_map_update_elem(&drops, &anew(scratch)->packet.source.service,
                        &anew(scratch)->no_drops, BPF_NOEXIST);
    total = bpf_map_lookup_elem(&drops, &anew(scratch)->packet.source.service);
    if (!total) {
      return false;
    }
  }
  total->packets += 1;
  total->bytes += packet->length;
  if (total->second != state.second) {
    total->second = state.second;
    total->new_sources = 0;
    total->samples[FAMILY_V4] = total->samples[FAMILY_V6] = 0;
  }

  bool is_new_source = false;
  struct source *source =
      scratch->is_source_known
          ? bpf_map_lookup_elem(&sources, &anew(scratch)->packet.source)
          : NULL;
  if (source) {
    source->refused_by = scratch->first_drop.refused_by;
    __sync_fetch_and_add(&source->packets, 1);
  } else if (total->new_sources < NEW_SOURCES_PER_SECOND) {
    total->new_sources += 1;
    bpf_map_update_elem(&sources, &anew(scratch)->packet.source,
                        &anew(scratch)->first_drop, BPF_NOEXIST);
    is_new_source = true;
  }

  // A new source is sampled beyond the allowance, so that a noisy one does not
  // hide it.
  __u32 *sampled = &total->samples[packet->dialled.family & 1];
  __u32 allowance = state.samples_per_second;
  if (*sampled < allowance || (allowance > 0 && is_new_source)) {
    *sampled += 1;
    bpf_map_push_elem(&samples, &anew(scratch)->packet, BPF_ANY);
  }
  return true;
}

static __always_inline enum verdict judge(void *context, enum hook hook,
                                          struct scratch *scratch) {
  scratch->generation = state.generation;
  if (!read_packet(context, hook, scratch)) {
    return PASS;
  }
  const struct guard *guard = find_guard(scratch);
  if (!guard ||
      !(has_refused_before(guard, scratch) || refuses(guard, scratch))) {
    return PASS_FLOW;
  }
  if (!is_for_this_host(context, hook, scratch) ||
      may_be_reply(context, hook, guard, scratch)) {
    return PASS;
  }
  // A hash map reuses a deleted element's memory at once, so what was read
  // above holds only if no rewrite was under way or has begun since.
  if (is_paused(scratch, guard->pause) || is_paused(scratch, NODE_PAUSE) ||
      state.generation != anew(scratch)->generation) {
    return PASS;
  }
  return record(anew(scratch)) ? DROP : PASS;
}

static __always_inline bool judge_in_scratch(void *context, enum hook hook) {
  struct scratch *scratch = get_scratch();
  if (!scratch) {
    return false;
  }
  __sync_fetch_and_add(&anew(scratch)->users, 1);
  if (scratch->users != 1) {
    __sync_fetch_and_add(&anew(scratch)->users, -1);
    return false;
  }
  // At most one of them is a flow.
  scratch->flow = hash_ipv4(context, hook) | hash_ipv6(context, hook);
  enum verdict verdict = judge(context, hook, scratch);
  if (verdict == PASS_FLOW) {
    __u64 flow = anew(scratch)->flow;
    *place_of(flow) = flow;
  }
  __sync_fetch_and_add(&anew(scratch)->users, -1);
  return verdict == DROP;
}

// As functions of their own, these keep their registers out of the fast path.
static __noinline bool judge_at_tcx(void *context) {
  return judge_in_scratch(context, TCX);
}

static __noinline bool judge_at_xdp(void *context) {
  return judge_in_scratch(context, XDP);
}

static __always_inline bool should_drop(void *context, enum hook hook) {
  // An open flow's packets leave here, whatever the size of its guard.
  if (__builtin_expect(has_passed(hash_ipv4(context, hook)), true) ||
      has_passed(hash_ipv6(context, hook))) {
    return false;
  }
  return (hook == XDP ? judge_at_xdp : judge_at_tcx)(context);
}

// TC_ACT_UNSPEC hands the packet to the next program, where TC_ACT_OK would
// skip it.
SEC("classifier")
int sluice_tcx(struct __sk_buff *buffer) {
  return should_drop(buffer, TCX) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

// A classic tc filter outlives its process. But the kernel empties an array of
// programs when its last descriptor closes, so this one then drops nothing.
SEC("classifier")
int sluice_tc(struct __sk_buff *buffer) {
  bpf_tail_call(buffer, &while_alive, 0);
  return TC_ACT_UNSPEC;
}

// Filters the socket to which nftables logs the first packet of a connection in
// another zone. It runs before that packet leaves, and so before any reply.
SEC("socket")
int sluice_zones(struct __sk_buff *message) {
  has_zones = true;
  return (int)message->len;
}

SEC("xdp.frags")
int sluice_xdp(struct xdp_md *buffer) {
  return should_drop(buffer, XDP) ? XDP_DROP : XDP_PASS;
}
