// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Turns a SYN into the SYN-ACK that nftables' `synproxy` would send, and sends
// it back. `synproxy` then takes the client's ACK. Whatever is unusual is left
// to it whole: VLAN tags, IP options, extension headers and SYNs with data. So
// is a source that conntrack may know: src/dataplane/flood/census.rs says why.

#include "frontend.h"

#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>

// The kernel makes cookies only for a GPL-compatible program.
char program_license[] SEC("license") = "GPL";

// What one frontend's clients are told, and how many have been on this CPU.
struct answer {
  __u64 sent;
  __u16 largest_segment;
  __u16 window_scale;
  // An earlier census may lack some of its clients.
  __u32 first_census;
};

enum { CENSUS_BITS = 20, NEWCOMER_BITS = 18 };

// A bit for each hash of a source that conntrack knew. The daemon writes it.
struct census {
  __u8 sources[1 << CENSUS_BITS >> 3];
  __u32 number;
};

// By the hash of a source, the minute in which it last returned a cookie.
struct newcomers {
  __u8 minutes[1 << NEWCOMER_BITS];
};

// A NodePort is here under each of its addresses.
MAP(answers, BPF_MAP_TYPE_PERCPU_HASH, struct frontend, struct answer, 65536,
    BPF_F_NO_PREALLOC);
MAP(census, BPF_MAP_TYPE_ARRAY, __u32, struct census, 1, 0);
MAP(newcomers, BPF_MAP_TYPE_ARRAY, __u32, struct newcomers, 1, 0);
// Holds `sluice_cookies`, for the classic filter to hand its packets to.
MAP(while_alive, BPF_MAP_TYPE_PROG_ARRAY, __u32, __u32, 1, 0);

enum {
  IPV4_WITHOUT_OPTIONS = 0x45,
  IPV4_MORE_FRAGMENTS_OR_OFFSET = 0x3fff,
  IPV4_DONT_FRAGMENT = 0x4000,
  HOP_LIMIT = 64,
  FLAGS_AT = 13,
  FIN_SYN_RST_ACK = 0x17,
  SYN = 0x02,
  ACK = 0x10,
  LONGEST_HEADER = 60,
  MOST_OPTIONS = 12,
};

enum { END, NOP, MSS, WINDOW_SCALE, SACK_PERMITTED, TIMESTAMPS = 8 };

// `synproxy` reads the client's options from the low bits of the timestamp that
// the client echoes.
enum {
  NO_SCALE = 0xf,
  HIGHEST_SCALE = 14,
  HAS_SACK = 0x10,
  OPTION_BITS = 0x3f
};

// What the client has offered.
struct offer {
  __u32 option_bits;
  __be32 timestamp;
  bool has_timestamps;
};

// Options that the client has not offered are NOPs here.
struct reply {
  struct tcphdr header;
  __be32 options[5];
};

// Each CPU's working memory, which stands in for the stack. Without
// CAP_PERFMON, Linux 6.1 refuses a narrow write to a word of the stack
// that has held a number.
struct scratch {
  // On a real-time kernel one packet can interrupt another. All that follows
  // belongs to the packet that found this at zero.
  __u64 users;
  struct frontend dialled;
  __be32 syn[LONGEST_HEADER / 4];
  struct reply reply;
  struct offer offer;
  // The verifier does not follow what is in memory, so every way through one
  // option leaves it in the same state for the next.
  volatile __u32 next_option, options_end;
  __u8 option_head[2];
};

MAP(scratches, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct scratch, 1, 0);

static __always_inline void *only_value_of(void *array) {
  static const volatile __u32 first_entry = 0;
  return bpf_map_lookup_elem(array, (const void *)&first_entry);
}

// False at the end of the options. Without CAP_PERFMON, only a helper can read
// at a computed offset.
static __always_inline bool read_option(struct __sk_buff *buffer,
                                        struct scratch *scratch) {
  struct offer *offer = &scratch->offer;
  __u8 *head = scratch->option_head;
  if (bpf_skb_load_bytes(buffer, scratch->next_option, head, 2) ||
      head[0] == END) {
    return false;
  }
  __u32 kind = head[0], length = kind == NOP ? 1 : head[1];
  scratch->next_option += length;
  if ((kind != NOP && length < 2) ||
      scratch->next_option > scratch->options_end) {
    return false;
  }
  if (kind == SACK_PERMITTED && length == 2) {
    offer->option_bits |= HAS_SACK;
  } else if (kind == WINDOW_SCALE && length == 3 &&
             !bpf_skb_load_bytes(buffer, scratch->next_option - 1, head, 1)) {
    __u32 scale = head[0] < HIGHEST_SCALE ? head[0] : HIGHEST_SCALE;
    offer->option_bits = (offer->option_bits & HAS_SACK) | scale;
  } else if (kind == TIMESTAMPS && length == 10) {
    offer->has_timestamps = !bpf_skb_load_bytes(
        buffer, scratch->next_option - 8, &offer->timestamp, 4);
  }
  return true;
}

static __always_inline struct offer read_options(struct __sk_buff *buffer,
                                                 struct scratch *scratch,
                                                 __u32 offset, __u32 end) {
  scratch->offer = (struct offer){.option_bits = NO_SCALE};
  scratch->next_option = offset;
  scratch->options_end = end;
  // Without CAP_PERFMON the verifier also follows a loop past its end, as a CPU
  // that guesses might, and gives up.
#pragma unroll
  for (int count = 0; count < MOST_OPTIONS; count++) {
    if (!read_option(buffer, scratch)) {
      break;
    }
  }
  return scratch->offer;
}

// Only the timestamp can remember the scale and SACK, so they go with it.
static __always_inline void write_options(__be32 *options, struct offer offer,
                                          const struct answer *answer) {
  const __u32 nops = 0x01010101;
  options[0] = bpf_htonl(MSS << 24 | 4 << 16 | answer->largest_segment);
  options[1] = options[2] = options[3] = options[4] = nops;
  if (!offer.has_timestamps) {
    return;
  }
  __u32 sack = offer.option_bits & HAS_SACK ? SACK_PERMITTED << 8 | 2 : 0x0101;
  // About a millisecond's ticks, which is all that a client asks of them.
  __u32 clock = bpf_ktime_get_coarse_ns() >> 20;
  options[1] = bpf_htonl(sack << 16 | TIMESTAMPS << 8 | 10);
  options[2] = bpf_htonl((clock & ~OPTION_BITS) | offer.option_bits);
  options[3] = offer.timestamp;
  if ((offer.option_bits & NO_SCALE) != NO_SCALE) {
    options[4] = bpf_htonl(NOP << 24 | WINDOW_SCALE << 16 | 3 << 8 |
                           answer->window_scale);
  }
}

// Replaces the TCP header at `offset`. The checksum is adjusted and not worked
// out anew, since that of a frame from a virtual link may still be unfinished.
static __always_inline bool write_segment(struct __sk_buff *buffer,
                                          struct scratch *scratch, __u32 offset,
                                          __u32 old_length, __u32 cookie,
                                          const struct answer *answer) {
  const struct tcphdr *syn = (const void *)scratch->syn;
  struct reply *reply = &scratch->reply;
  reply->header = (struct tcphdr){
      .source = syn->dest,
      .dest = syn->source,
      .seq = bpf_htonl(cookie),
      .ack_seq = bpf_htonl(bpf_ntohl(syn->seq) + 1),
      .doff = sizeof(*reply) / 4,
      .syn = 1,
      .ack = 1,
      .check = syn->check,
  };
  write_options(
      reply->options,
      read_options(buffer, scratch, offset + sizeof(*syn), offset + old_length),
      answer);
  __s64 difference = bpf_csum_diff(scratch->syn, LONGEST_HEADER,
                                   (__be32 *)reply, sizeof(*reply), 0);
  __u32 checksum_at = offset + __builtin_offsetof(struct tcphdr, check);
  if (buffer->len != offset + sizeof(*reply) &&
      bpf_skb_change_tail(buffer, offset + sizeof(*reply), 0)) {
    return false;
  }
  return !bpf_skb_store_bytes(buffer, offset, reply, sizeof(*reply), 0) &&
         !bpf_l4_csum_replace(buffer, checksum_at, 0, difference, 0) &&
         (old_length == sizeof(*reply) ||
          !bpf_l4_csum_replace(buffer, checksum_at, bpf_htons(old_length),
                               bpf_htons(sizeof(*reply)),
                               BPF_F_PSEUDO_HDR | 2));
}

// The caller has seen that the frame holds an Ethernet header.
static __always_inline int send_back(struct __sk_buff *buffer,
                                     struct ethhdr *frame,
                                     struct answer *answer) {
  __u16 *addresses = (void *)frame;
#pragma unroll
  for (int half = 0; half < ETH_ALEN / 2; half++) {
    __u16 destination = addresses[half];
    addresses[half] = addresses[half + ETH_ALEN / 2];
    addresses[half + ETH_ALEN / 2] = destination;
  }
  answer->sent += 1;
  return (int)bpf_redirect(buffer->ifindex, 0);
}

static __always_inline void *ip_header(const struct __sk_buff *buffer) {
  return (void *)(long)buffer->data + ETH_HLEN;
}

// Whether a TCP header can follow. Without CAP_PERFMON a pointer into the frame
// can be compared with nothing but the frame's end, not even with NULL.
#define HAS_ROOM_FOR_TCP(buffer, ip)                                           \
  ((void *)((ip) + 1) + sizeof(struct tcphdr) <=                               \
   (void *)(long)(buffer)->data_end)

static __always_inline __u8 flags_of(const struct tcphdr *segment) {
  return ((const __u8 *)segment)[FLAGS_AT] & FIN_SYN_RST_ACK;
}

static __always_inline bool is_bare_syn(const struct tcphdr *segment,
                                        __u64 length) {
  return flags_of(segment) == SYN && length == segment->doff * 4ULL;
}

// The compiler would join two comparisons into one of a copy, from which the
// verifiers of older kernels learn nothing about the number itself.
#define ANEW(number)                                                           \
  ({                                                                           \
    asm volatile("" : "+r"(number));                                           \
    number;                                                                    \
  })

// Zeros follow it, so that its checksum can be taken at a fixed length.
static __always_inline bool read_syn(struct __sk_buff *buffer,
                                     struct scratch *scratch, __u32 offset,
                                     __u64 *length) {
  __builtin_memset(scratch->syn, 0, sizeof(scratch->syn));
  return ANEW(*length) >= sizeof(struct tcphdr) &&
         ANEW(*length) <= LONGEST_HEADER &&
         !bpf_skb_load_bytes(buffer, offset, scratch->syn, *length);
}

static __always_inline __u32 hash_of(__u32 folded_source) {
  return folded_source * 0x9e3779b1;
}

// Of 69 s, and never zero.
static __always_inline __u8 this_minute(void) {
  return bpf_ktime_get_coarse_ns() >> 36 | 0x80;
}

static __always_inline void note_newcomer(__u32 hash) {
  struct newcomers *all = only_value_of(&newcomers);
  if (all) {
    all->minutes[hash >> (32 - NEWCOMER_BITS)] = this_minute();
  }
}

static __always_inline bool is_stranger(__u32 hash,
                                        const struct answer *answer) {
  const __u32 slot = hash >> (32 - CENSUS_BITS);
  const struct census *known = only_value_of(&census);
  if (!known || known->number < answer->first_census ||
      known->sources[slot / 8] >> slot % 8 & 1) {
    return false;
  }
  const struct newcomers *all = only_value_of(&newcomers);
  __u8 minute = all ? all->minutes[hash >> (32 - NEWCOMER_BITS)] : 0;
  return !minute || ((this_minute() - minute) & 0x7f) > 2;
}

static __always_inline bool is_for_this_host(const struct __sk_buff *buffer) {
  return buffer->pkt_type == PACKET_HOST && !buffer->vlan_present;
}

static __always_inline int answer_ipv4(struct __sk_buff *buffer,
                                       struct scratch *scratch) {
  struct iphdr *ip = ip_header(buffer);
  if (!HAS_ROOM_FOR_TCP(buffer, ip) || *(__u8 *)ip != IPV4_WITHOUT_OPTIONS ||
      ip->protocol != IPPROTO_TCP ||
      ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS_OR_OFFSET)) {
    return TC_ACT_UNSPEC;
  }
  struct tcphdr *tcp = (void *)(ip + 1);
  scratch->dialled = (struct frontend){
      .address.words = {ip->daddr}, tcp->dest, IPPROTO_TCP, FAMILY_V4};
  struct answer *answer = bpf_map_lookup_elem(&answers, &scratch->dialled);
  if (!answer) {
    return TC_ACT_UNSPEC;
  }
  __u32 hash = hash_of(ip->saddr);
  if (!tcp->syn && !bpf_tcp_raw_check_syncookie_ipv4(ip, tcp)) {
    note_newcomer(hash);
  }
  __u64 length = bpf_ntohs(ip->tot_len) - sizeof(*ip);
  // The kernel drops the sources that no host can have.
  __u8 network = *(__u8 *)&ip->saddr;
  const __u32 offset = ETH_HLEN + sizeof(*ip);
  if (!is_bare_syn(tcp, length) || !is_for_this_host(buffer) || network == 0 ||
      network == 127 || network >= 224 || !is_stranger(hash, answer) ||
      !read_syn(buffer, scratch, offset, &length)) {
    return TC_ACT_UNSPEC;
  }
  __s64 cookie =
      bpf_tcp_raw_gen_syncookie_ipv4(ip, (void *)scratch->syn, length);
  if (cookie < 0) {
    return TC_ACT_UNSPEC;
  }
  if (!write_segment(buffer, scratch, offset, length, cookie, answer)) {
    return TC_ACT_SHOT;
  }
  ip = ip_header(buffer);
  if (!HAS_ROOM_FOR_TCP(buffer, ip)) {
    return TC_ACT_SHOT;
  }
  __be32 client = ip->saddr;
  ip->saddr = ip->daddr;
  ip->daddr = client;
  ip->tot_len = bpf_htons(sizeof(*ip) + sizeof(struct reply));
  ip->frag_off = bpf_htons(IPV4_DONT_FRAGMENT);
  ip->ttl = HOP_LIMIT;
  ip->tos = ip->id = ip->check = 0;
  __u32 sum = bpf_csum_diff(NULL, 0, (__be32 *)ip, sizeof(*ip), 0);
  sum = (sum & 0xffff) + (sum >> 16);
  ip->check = ~(sum + (sum >> 16));
  return send_back(buffer, (void *)ip - ETH_HLEN, answer);
}

static __always_inline int answer_ipv6(struct __sk_buff *buffer,
                                       struct scratch *scratch) {
  struct ipv6hdr *ip = ip_header(buffer);
  if (!HAS_ROOM_FOR_TCP(buffer, ip) || ip->version != 6 ||
      ip->nexthdr != IPPROTO_TCP) {
    return TC_ACT_UNSPEC;
  }
  struct tcphdr *tcp = (void *)(ip + 1);
  scratch->dialled = (struct frontend){*(const union address *)&ip->daddr,
                                       tcp->dest, IPPROTO_TCP, FAMILY_V6, 0};
  struct answer *answer = bpf_map_lookup_elem(&answers, &scratch->dialled);
  if (!answer) {
    return TC_ACT_UNSPEC;
  }
  const __be32 *source = ip->saddr.s6_addr32;
  __u32 hash = hash_of(source[0] ^ source[1] ^ source[2] ^ source[3]);
  if (!tcp->syn && !bpf_tcp_raw_check_syncookie_ipv6(ip, tcp)) {
    note_newcomer(hash);
  }
  __u64 length = bpf_ntohs(ip->payload_len);
  __u8 network = ip->saddr.s6_addr[0];
  const __u32 offset = ETH_HLEN + sizeof(*ip);
  if (!is_bare_syn(tcp, length) || !is_for_this_host(buffer) || network == 0 ||
      network == 0xff || !is_stranger(hash, answer) ||
      !read_syn(buffer, scratch, offset, &length)) {
    return TC_ACT_UNSPEC;
  }
  __s64 cookie =
      bpf_tcp_raw_gen_syncookie_ipv6(ip, (void *)scratch->syn, length);
  if (cookie < 0) {
    return TC_ACT_UNSPEC;
  }
  if (!write_segment(buffer, scratch, offset, length, cookie, answer)) {
    return TC_ACT_SHOT;
  }
  ip = ip_header(buffer);
  if (!HAS_ROOM_FOR_TCP(buffer, ip)) {
    return TC_ACT_SHOT;
  }
  ip->daddr = ip->saddr;
  *(union address *)&ip->saddr = scratch->dialled.address;
  *(__be32 *)ip = bpf_htonl(6U << 28);
  ip->payload_len = bpf_htons(sizeof(struct reply));
  ip->hop_limit = HOP_LIMIT;
  return send_back(buffer, (void *)ip - ETH_HLEN, answer);
}

// TC_ACT_UNSPEC hands the packet to the next program.
SEC("classifier")
int sluice_cookies(struct __sk_buff *buffer) {
  struct scratch *scratch = only_value_of(&scratches);
  if (!scratch) {
    return TC_ACT_UNSPEC;
  }
  __sync_fetch_and_add(&scratch->users, 1);
  int action = TC_ACT_UNSPEC;
  if (scratch->users == 1 && buffer->protocol == bpf_htons(ETH_P_IP)) {
    action = answer_ipv4(buffer, scratch);
  } else if (scratch->users == 1 && buffer->protocol == bpf_htons(ETH_P_IPV6)) {
    action = answer_ipv6(buffer, scratch);
  }
  __sync_fetch_and_add(&scratch->users, -1);
  return action;
}

// A classic tc filter outlives its process, and this one then answers nothing.
SEC("classifier")
int sluice_tc_syn(struct __sk_buff *buffer) {
  bpf_tail_call(buffer, &while_alive, 0);
  return TC_ACT_UNSPEC;
}
