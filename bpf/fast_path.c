// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Translates and forwards the packets of open flows, which the daemon copies
// here from conntrack. Whatever is unusual goes the slow way, which is the
// kernel's own. docs/internals/fast-path.md gives the reasons.

#include "frontend.h"

#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>

// The kernel looks up routes only for a GPL-compatible program.
char program_license[] SEC("license") = "GPL";

// src/dataplane/fast_path/layout.rs declares the same structs and periods.
struct tuple {
  union address source, destination;
  __be16 source_port, destination_port;
  __u8 protocol;
  __u8 family;
  __u16 padding;
};

// What was found of a way's route, and the packets for which that holds.
struct hop {
  __u32 epoch, arrives_by, leaves_by;
  __u16 longest, traffic_class;
  // The destination's, and then the source's.
  __u32 hardware_addresses[3];
};

// One direction of a flow.
struct way {
  struct tuple becomes;
  // From then on, the next packet goes the slow way.
  __u64 slow_due;
  // What the translation adds to a sum over the addresses, and over the ports.
  __u16 address_change, port_change;
  struct hop hop;
  // All its packets go the slow way, until the daemon removes it.
  __u64 is_closed;
};

struct totals {
  __u64 packets, bytes;
};

// In nanoseconds. A way that is a whole lapse overdue is closed, since the
// entry that it was copied from may be about to expire.
static const __u64 slow_period = 4000000000, lapse = 8000000000;

enum {
  AF_INET = 2,
  AF_INET6 = 10,
  IPV4_WITHOUT_OPTIONS = 0x45,
  IPV4_MORE_FRAGMENTS_OR_OFFSET = 0x3fff,
  CLASS_WITHOUT_ECN = 0xfc,
  TCP_FLAGS_AT = 13,
  FIN_SYN_RST = 0x07,
  ACK = 0x10,
  // One packet in 32 is sampled: it is always sought, and may give a hint.
  SAMPLE_BITS = 5,
  // At most 4,096 hints are given in a second.
  HINT_BITS = 12,
  MISSED_BITS = 10,
};

// By the hash of a tuple, the second in which it last gave a hint.
struct hinted {
  __u8 seconds[1 << HINT_BITS];
};

// Each CPU's working memory, which stands in for the stack. Without CAP_PERFMON
// the kernel puts a speculation barrier after most writes to the stack.
struct scratch {
  // On a real-time kernel one packet can interrupt another. What follows
  // `missed` belongs to the packet that found this at zero.
  __u64 users;
  __u64 random;
  // The hashes of tuples that have lately missed, and so need not be sought.
  __u32 missed[1 << MISSED_BITS];
  __u64 hash;
  __u32 is_plain;
  volatile int action;
  struct tuple tuple;
  struct bpf_fib_lookup route;
  struct hop hop;
};

MAP(ways, BPF_MAP_TYPE_HASH, struct tuple, struct way, 131072,
    BPF_F_NO_PREALLOC);
// The indexes of the links that a packet may leave by.
MAP(fit_links, BPF_MAP_TYPE_HASH, __u32, __u8, 16384, BPF_F_NO_PREALLOC);
MAP(hinted, BPF_MAP_TYPE_ARRAY, __u32, struct hinted, 1, 0);
MAP(totals, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct totals, 1, 0);
MAP(scratches, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct scratch, 1, 0);
// Holds `sluice_fast`, for the classic filter to hand its packets to.
MAP(while_alive, BPF_MAP_TYPE_PROG_ARRAY, __u32, __u32, 1, 0);

// The tuples of some packets that missed, for the daemon to look up.
struct {
  __uint(type, BPF_MAP_TYPE_QUEUE);
  __uint(value_size, sizeof(struct tuple));
  __uint(max_entries, 1024);
} hints SEC(".maps");

// The daemon raises it whenever a link, a route or a neighbour has changed.
volatile __u32 epoch;

static __always_inline void *only_value_of(void *array) {
  static const volatile __u32 first_entry = 0;
  return bpf_map_lookup_elem(array, (const void *)&first_entry);
}

// Returns the same pointer, so that the compiler computes a field's address
// anew, where it would keep one on the stack.
#define ANEW(pointer)                                                          \
  ({                                                                           \
    typeof(pointer) copy = (pointer);                                          \
    asm volatile("" : "+r"(copy));                                             \
    copy;                                                                      \
  })

// `family` and `protocol` are constants wherever they are passed, because
// without CAP_PERFMON a frame can be read only at fixed offsets.
static __always_inline __u32 ip_header_size(int family) {
  return family == FAMILY_V4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
}

static __always_inline __u32 headers_size(int family, int protocol) {
  return ip_header_size(family) + (protocol == IPPROTO_TCP
                                       ? sizeof(struct tcphdr)
                                       : sizeof(struct udphdr));
}

// A helper that writes to the frame voids the pointer.
static __always_inline void *
ip_header(const volatile struct __sk_buff *buffer) {
  return (void *)(long)buffer->data + ETH_HLEN;
}

// Whether the frame's first piece holds so many bytes from the IP header on.
static __always_inline bool holds(const volatile struct __sk_buff *buffer,
                                  const void *ip, __u32 size) {
  return ip + size <= (void *)(long)buffer->data_end;
}

static __always_inline __u64 mix(__u64 hash, __u64 word) {
  return (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15ULL;
}

static __always_inline bool is_sampled(const struct scratch *scratch) {
  return scratch->random >> (64 - SAMPLE_BITS) == 0;
}

static __always_inline __u32 *place_among_missed(struct scratch *scratch,
                                                 __u64 hash) {
  return &scratch->missed[hash >> (64 - MISSED_BITS)];
}

// The functions that few packets reach are not inlined. Their values would take
// registers from all other packets, whose own would then go to the stack.
static __noinline void hint(struct scratch *scratch) {
  __u8 second = bpf_ktime_get_coarse_ns() >> 30;
  struct hinted *recent = only_value_of(&hinted);
  if (!recent) {
    return;
  }
  // The second is part of the hash, so that no flow hides another for long.
  __u8 *last = &recent->seconds[mix(scratch->hash, second) >> (64 - HINT_BITS)];
  if (*last != second) {
    *last = second;
    bpf_map_push_elem(&hints, &scratch->tuple, 0);
  }
}

// Conntrack must see the end of a connection from both sides.
static __noinline void close_flow(struct scratch *scratch, struct way *way) {
  way->is_closed = true;
  struct tuple *reply = &scratch->tuple;
  reply->source = way->becomes.destination;
  reply->destination = way->becomes.source;
  reply->source_port = way->becomes.destination_port;
  reply->destination_port = way->becomes.source_port;
  struct way *back = bpf_map_lookup_elem(&ways, reply);
  if (back) {
    back->is_closed = true;
  }
}

// The length of the packet, or of the segments that it will be cut into. It is
// zero if the lengths in its headers do not add up.
static __always_inline __u32 length_on_wire(struct __sk_buff *buffer, void *ip,
                                            int family, int protocol) {
  __u32 length = family == FAMILY_V4
                     ? bpf_ntohs(((struct iphdr *)ip)->tot_len)
                     : bpf_ntohs(((struct ipv6hdr *)ip)->payload_len) +
                           sizeof(struct ipv6hdr);
  bool is_padded = buffer->len == ETH_ZLEN && ETH_HLEN + length < ETH_ZLEN;
  if (ETH_HLEN + length != buffer->len && !is_padded) {
    return 0;
  }
  void *transport = ip + ip_header_size(family);
  if (protocol == IPPROTO_UDP) {
    __u32 stated = bpf_ntohs(((struct udphdr *)transport)->len);
    // The kernel does not say whether such a bundle holds a tunnel's packets.
    bool is_one = !buffer->gso_size && stated >= sizeof(struct udphdr);
    return is_one && ip_header_size(family) + stated == length ? length : 0;
  }
  __u32 tcp_size = ((struct tcphdr *)transport)->doff * 4;
  __u32 headers = ip_header_size(family) + tcp_size;
  if (tcp_size < sizeof(struct tcphdr) || headers > length) {
    return 0;
  }
  return buffer->gso_size ? headers + buffer->gso_size : length;
}

static __always_inline void aim(struct bpf_fib_lookup *route,
                                const union address *from, __be16 from_port,
                                const union address *to, __be16 to_port) {
  *(union address *)route->ipv6_src = *from;
  *(union address *)route->ipv6_dst = *to;
  route->sport = from_port;
  route->dport = to_port;
}

// A packet may leave only by a fit link, and arrive only by the one that leads
// back to its source, as under the strictest `rp_filter`. The kernel routes it
// after it has translated the destination, and before it translates the source.
static __noinline bool find_hop(struct __sk_buff *buffer,
                                struct scratch *scratch, struct way *way,
                                __u32 length, __u32 traffic_class) {
  const struct tuple *was = &scratch->tuple, *becomes = &way->becomes;
  struct bpf_fib_lookup *route = &scratch->route;
  struct hop *hop = &scratch->hop;
  // Should the epoch rise meanwhile, the next packet looks again.
  *hop = (struct hop){.epoch = epoch,
                      .arrives_by = buffer->ifindex,
                      .longest = length,
                      .traffic_class = traffic_class};
  const bool is_v4 = was->family == FAMILY_V4;
  *route = (struct bpf_fib_lookup){
      .family = is_v4 ? AF_INET : AF_INET6,
      .l4_protocol = was->protocol,
      .tot_len = length,
      .ifindex = buffer->ifindex,
      // IPv4's `tos` is the first byte of this.
      .flowinfo = bpf_htonl(traffic_class << (is_v4 ? 24 : 20))};
  aim(route, &was->source, was->source_port, &becomes->destination,
      becomes->destination_port);
  if (bpf_fib_lookup(buffer, route, sizeof(*route), 0) !=
          BPF_FIB_LKUP_RET_SUCCESS ||
      !bpf_map_lookup_elem(&fit_links, &route->ifindex)) {
    return false;
  }
  hop->leaves_by = route->ifindex;
  __u16 *addresses = (__u16 *)hop->hardware_addresses;
#pragma unroll
  for (int index = 0; index < ETH_ALEN / 2; index++) {
    addresses[index] = ((const __u16 *)route->dmac)[index];
    addresses[ETH_ALEN / 2 + index] = ((const __u16 *)route->smac)[index];
  }

  route->family = was->family == FAMILY_V4 ? AF_INET : AF_INET6;
  route->tot_len = 1;
  route->flowinfo = 0;
  aim(route, &becomes->destination, becomes->destination_port, &was->source,
      was->source_port);
  if (bpf_fib_lookup(buffer, route, sizeof(*route), 0) !=
          BPF_FIB_LKUP_RET_SUCCESS ||
      route->ifindex != hop->arrives_by) {
    return false;
  }
  way->hop = *hop;
  return true;
}

static __always_inline bool has_hop(struct __sk_buff *buffer,
                                    struct scratch *scratch, struct way *way,
                                    void *ip, int family, int protocol) {
  const struct iphdr *v4 = ip;
  const struct ipv6hdr *v6 = ip;
  __u32 length = length_on_wire(buffer, ip, family, protocol);
  if (length == 0 || length > 0xffff ||
      (family == FAMILY_V4 ? v4->ttl : v6->hop_limit) <= 1) {
    return false;
  }
  __u32 traffic_class =
      CLASS_WITHOUT_ECN &
      (family == FAMILY_V4 ? v4->tos : bpf_ntohs(*(__be16 *)ip) >> 4);
  const struct hop *hop = &way->hop;
  return (hop->epoch == epoch && hop->arrives_by == buffer->ifindex &&
          length <= hop->longest && hop->traffic_class == traffic_class) ||
         find_hop(buffer, scratch, way, length, traffic_class);
}

// Mends TCP's or UDP's checksum, and the sum over the whole packet that some
// cards hand over. What the helper does to the latter for a pseudo-header
// differs between kernels, so it is kept from touching it.
static __always_inline bool mend_checksums(struct __sk_buff *buffer,
                                           const struct way *way, void *ip,
                                           int family, int protocol) {
  const bool is_tcp = protocol == IPPROTO_TCP;
  const __u32 offset = ETH_HLEN + ip_header_size(family) +
                       (is_tcp ? __builtin_offsetof(struct tcphdr, check)
                               : __builtin_offsetof(struct udphdr, check));
  const __u64 flags = is_tcp ? 0 : BPF_F_MARK_MANGLED_0;
  // IPv4's header sums to the same as before, since it has its own checksum.
  __u32 change =
      family == FAMILY_V4 ? 0 : way->address_change + (__u16)~bpf_htons(1);
  bool has_checksum = is_tcp || *(__u16 *)(ip - ETH_HLEN + offset);
  change += has_checksum ? (__u16)~way->address_change : way->port_change;
  __u64 pseudo = bpf_csum_update(buffer, change) < 0 ? BPF_F_PSEUDO_HDR : 0;
  return !bpf_l4_csum_replace(buffer, offset, 0, way->address_change,
                              flags | pseudo) &&
         !bpf_l4_csum_replace(buffer, offset, 0, way->port_change, flags);
}

static __always_inline void rewrite_ipv4(struct __sk_buff *buffer,
                                         const struct way *way,
                                         struct iphdr *ip) {
  ip->saddr = way->becomes.source.words[0];
  ip->daddr = way->becomes.destination.words[0];
  ip->ttl--;
  __u32 sum =
      (__u16)~ip->check + way->address_change + (__u16)~bpf_htons(0x0100);
  sum = (sum & 0xffff) + (sum >> 16);
  ip->check = ~(sum + (sum >> 16));
  // The kernel's `rt_tos2priority`, which picks the band of a queue.
  buffer->priority = 0x4620 >> (ip->tos >> 3 & 3) * 4 & 0xf;
}

static __always_inline int translate(struct __sk_buff *buffer,
                                     const struct way *way, int family,
                                     int protocol) {
  void *ip = ip_header(buffer);
  if (!holds(buffer, ip, headers_size(family, protocol)) ||
      !mend_checksums(buffer, way, ip, family, protocol)) {
    return TC_ACT_SHOT;
  }
  ip = ip_header(buffer);
  if (!holds(buffer, ip, headers_size(family, protocol))) {
    return TC_ACT_SHOT;
  }
  if (family == FAMILY_V4) {
    rewrite_ipv4(buffer, way, ip);
  } else {
    struct ipv6hdr *header = ip;
    *(union address *)&header->saddr = way->becomes.source;
    *(union address *)&header->daddr = way->becomes.destination;
    header->hop_limit--;
  }
  struct udphdr *ports = ip + ip_header_size(family);
  ports->source = way->becomes.source_port;
  ports->dest = way->becomes.destination_port;
  __builtin_memcpy((__u32 *)(ip - ETH_HLEN), way->hop.hardware_addresses,
                   sizeof(way->hop.hardware_addresses));
  struct totals *sent = only_value_of(&totals);
  if (sent) {
    sent->packets++;
    sent->bytes += buffer->len - ETH_HLEN;
  }
  return (int)bpf_redirect(way->hop.leaves_by, 0);
}

// A slow packet now and then keeps conntrack's entry alive, and has the kernel
// make sure of the next hop.
static __always_inline bool is_due_to_go_slowly(struct scratch *scratch,
                                                struct way *way) {
  __u64 now = bpf_ktime_get_coarse_ns();
  if (now < way->slow_due) {
    return false;
  }
  if (now > way->slow_due + lapse) {
    close_flow(scratch, way);
  } else {
    way->slow_due = now + slow_period;
    // No event tells of some changes, such as a path's MTU.
    way->hop.longest = 0;
  }
  return true;
}

// It is no SYN, FIN or reset.
static __always_inline bool is_plain(const void *ip, int family, int protocol) {
  const __u8 *flags = ip + ip_header_size(family) + TCP_FLAGS_AT;
  return protocol != IPPROTO_TCP || (*flags & (FIN_SYN_RST | ACK)) == ACK;
}

static __always_inline void read_tuple(struct tuple *tuple, const void *ip,
                                       int family, int protocol) {
  if (family == FAMILY_V4) {
    const struct iphdr *header = ip;
    tuple->source = (union address){.halves = {header->saddr}};
    tuple->destination = (union address){.halves = {header->daddr}};
  } else {
    const struct ipv6hdr *header = ip;
    tuple->source = *(const union address *)&header->saddr;
    tuple->destination = *(const union address *)&header->daddr;
  }
  const struct udphdr *ports = ip + ip_header_size(family);
  tuple->source_port = ports->source;
  tuple->destination_port = ports->dest;
  tuple->protocol = protocol;
  tuple->family = family;
}

// In both families, the two addresses lie just before the two ports.
static __always_inline __u64 hash_of_tuple(const void *ip, int family,
                                           int protocol) {
  const __u32 *ports = ip + ip_header_size(family);
  const __u64 *addresses = (const __u64 *)ports;
  __u64 hash = mix(protocol, *ports);
#pragma unroll
  for (int index = 1; index <= (family == FAMILY_V4 ? 1 : 4); index++) {
    hash = mix(hash, addresses[-index]);
    // Or the compiler would load them all first, and run out of registers.
    asm volatile("" : "+r"(hash) : : "memory");
  }
  return hash;
}

static __always_inline void forward(struct __sk_buff *buffer,
                                    struct scratch *scratch, int family,
                                    int protocol) {
  struct way *way = bpf_map_lookup_elem(&ways, &ANEW(scratch)->tuple);
  if (!way) {
    *place_among_missed(ANEW(scratch), scratch->hash) = scratch->hash >> 16;
    if (is_sampled(scratch) && scratch->is_plain) {
      hint(scratch);
    }
    return;
  }
  *place_among_missed(ANEW(scratch), scratch->hash) = 0;
  if (!scratch->is_plain) {
    close_flow(scratch, way);
    return;
  }
  if (way->is_closed || is_due_to_go_slowly(scratch, way)) {
    return;
  }
  void *ip = ip_header(buffer);
  if (!holds(buffer, ip, headers_size(family, protocol)) ||
      !has_hop(buffer, scratch, way, ip, family, protocol)) {
    return;
  }
  scratch->action = translate(buffer, way, family, protocol);
}

static __always_inline int consider(struct __sk_buff *buffer, int family,
                                    int protocol) {
  struct scratch *scratch = only_value_of(&scratches);
  const void *ip = ip_header(buffer);
  if (!scratch || !holds(buffer, ip, headers_size(family, protocol))) {
    return TC_ACT_UNSPEC;
  }
  __u64 hash = hash_of_tuple(ip, family, protocol);
  scratch->random = scratch->random * 6364136223846793005ULL + 1;
  if (*place_among_missed(ANEW(scratch), hash) == (__u32)(hash >> 16) &&
      !is_sampled(scratch) && is_plain(ip, family, protocol)) {
    return TC_ACT_UNSPEC;
  }
  __sync_fetch_and_add(&scratch->users, 1);
  if (scratch->users != 1) {
    __sync_fetch_and_add(&scratch->users, -1);
    return TC_ACT_UNSPEC;
  }
  scratch->hash = hash;
  scratch->is_plain = is_plain(ip, family, protocol);
  scratch->action = TC_ACT_UNSPEC;
  read_tuple(&ANEW(scratch)->tuple, ip, family, protocol);
  forward(buffer, scratch, family, protocol);
  int action = scratch->action;
  __sync_fetch_and_add(&scratch->users, -1);
  return action;
}

static __always_inline int by_protocol(struct __sk_buff *buffer, int family,
                                       __u8 protocol) {
  return protocol == IPPROTO_TCP   ? consider(buffer, family, IPPROTO_TCP)
         : protocol == IPPROTO_UDP ? consider(buffer, family, IPPROTO_UDP)
                                   : TC_ACT_UNSPEC;
}

// TC_ACT_UNSPEC hands the packet to the next program, and then to the kernel.
SEC("classifier")
int sluice_fast(struct __sk_buff *buffer) {
  if (buffer->pkt_type != PACKET_HOST || buffer->vlan_present) {
    return TC_ACT_UNSPEC;
  }
  const struct iphdr *v4 = ip_header(buffer);
  const struct ipv6hdr *v6 = (const void *)v4;
  if (!holds(buffer, v4, sizeof(*v4))) {
    return TC_ACT_UNSPEC;
  }
  if (buffer->protocol == bpf_htons(ETH_P_IP) &&
      *(const __u8 *)v4 == IPV4_WITHOUT_OPTIONS &&
      !(v4->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS_OR_OFFSET))) {
    return by_protocol(buffer, FAMILY_V4, v4->protocol);
  }
  if (buffer->protocol == bpf_htons(ETH_P_IPV6) && v6->version == 6) {
    return by_protocol(buffer, FAMILY_V6, v6->nexthdr);
  }
  return TC_ACT_UNSPEC;
}

// A classic tc filter outlives its process, and this one then forwards nothing.
SEC("classifier")
int sluice_tc_fast(struct __sk_buff *buffer) {
  bpf_tail_call(buffer, &while_alive, 0);
  return TC_ACT_UNSPEC;
}
