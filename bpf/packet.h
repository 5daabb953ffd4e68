// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reads a frame's addresses and ports. Whatever is unusual is left unread, and
// so goes on to nftables: VLAN tags, fragments, and most extension headers.

#ifndef PACKET_H
#define PACKET_H

#include "scratch.h"

#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>

#include <bpf/bpf_endian.h>

// The hook that the program runs at, where a classic tc filter counts as TCX.
// It is a constant wherever it is passed.
enum hook { TCX, XDP };

enum {
  IPV4_MORE_FRAGMENTS_OR_OFFSET = 0x3fff,
  // The version 4, and a header of five words.
  IPV4_WITHOUT_OPTIONS = 0x45,
  MOST_EXTENSION_HEADERS = 4,
  TCP_FIN_SYN_RST_ACK = 0x17,
  TCP_SYN = 0x02,
};

// The part of a frame that is in one piece, which holds the headers as a rule.
struct frame {
  const void *start, *end;
};

static __always_inline struct frame get_frame(void *context, enum hook hook) {
  const struct xdp_md *xdp = context;
  const struct __sk_buff *tcx = context;
  return hook == XDP ? (struct frame){(void *)(long)xdp->data,
                                      (void *)(long)xdp->data_end}
                     : (struct frame){(void *)(long)tcx->data,
                                      (void *)(long)tcx->data_end};
}

// The frame must be known to hold it.
static __always_inline __be16 ether_type(struct frame frame) {
  return *(const __be16 *)(frame.start + ETH_HLEN - sizeof(__be16));
}

// Without CAP_PERFMON, only these helpers can read at a computed offset.
static __always_inline bool load(void *context, enum hook hook, __u32 offset,
                                 void *into, __u32 length) {
  offset += ETH_HLEN;
  return (hook == XDP ? bpf_xdp_load_bytes(context, offset, into, length)
                      : bpf_skb_load_bytes(context, offset, into, length)) == 0;
}

static __always_inline bool has_ports(__u8 protocol) {
  return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP ||
         protocol == IPPROTO_SCTP;
}

// The transport header is at `offset`. If that is its usual place, it is read
// straight from the frame.
static __always_inline bool read_transport(void *context, enum hook hook,
                                           __u32 offset, __u32 usual_offset,
                                           struct scratch *scratch) {
  struct packet *packet = &scratch->packet;
  bool is_tcp = packet->dialled.protocol == IPPROTO_TCP;
  __u32 length = is_tcp ? sizeof(scratch->transport.tcp)
                        : sizeof(scratch->transport.ports);
  if (!has_ports(packet->dialled.protocol) ||
      offset + length > packet->length) {
    return false;
  }
  struct frame frame = get_frame(context, hook);
  const union transport *header = frame.start + ETH_HLEN + usual_offset;
  if (offset == usual_offset && (const void *)(header + 1) <= frame.end) {
    scratch->transport = *header;
  } else if (!load(context, hook, offset, &anew(scratch)->transport, length)) {
    return false;
  }
  packet = &anew(scratch)->packet;
  packet->source_port = scratch->transport.ports[0];
  packet->dialled.port = scratch->transport.ports[1];
  packet->is_bare_syn = is_tcp && (scratch->transport.tcp[TCP_FLAGS_AT] &
                                   TCP_FIN_SYN_RST_ACK) == TCP_SYN;
  return true;
}

static __always_inline bool read_ipv4(void *context, enum hook hook,
                                      struct scratch *scratch) {
  struct frame frame = get_frame(context, hook);
  const struct iphdr *header = frame.start + ETH_HLEN;
  if ((const void *)(header + 1) > frame.end || header->version != 4 ||
      header->ihl < 5 ||
      header->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS_OR_OFFSET)) {
    return false;
  }
  struct packet *packet = &scratch->packet;
  packet->source.address.words[0] = header->saddr;
  packet->dialled.address.words[0] = header->daddr;
  packet->source.family = packet->dialled.family = FAMILY_V4;
  packet->dialled.protocol = header->protocol;
  packet->length = bpf_ntohs(header->tot_len);
  return read_transport(context, hook, header->ihl * 4, sizeof(*header),
                        scratch);
}

static __always_inline bool read_ipv6(void *context, enum hook hook,
                                      struct scratch *scratch) {
  struct frame frame = get_frame(context, hook);
  const struct ipv6hdr *header = frame.start + ETH_HLEN;
  if ((const void *)(header + 1) > frame.end || header->version != 6) {
    return false;
  }
  struct packet *packet = &scratch->packet;
  packet->source.address = *(const union address *)&header->saddr;
  packet->dialled.address = *(const union address *)&header->daddr;
  packet->source.family = packet->dialled.family = FAMILY_V6;
  packet->length = sizeof(*header) + bpf_ntohs(header->payload_len);

  __u32 offset = sizeof(*header);
  __u8 next = header->nexthdr;
  const struct ipv6_opt_hdr *options = &scratch->options;
#pragma unroll
  for (int count = 0; count < MOST_EXTENSION_HEADERS; count++) {
    if (next != IPPROTO_HOPOPTS && next != IPPROTO_DSTOPTS) {
      break;
    }
    if (!load(context, hook, offset, &anew(scratch)->options,
              sizeof(*options))) {
      return false;
    }
    next = options->nexthdr;
    offset += (options->hdrlen + 1) * 8;
  }
  packet->dialled.protocol = next;
  return read_transport(context, hook, offset, sizeof(*header), scratch);
}

static __always_inline bool read_packet(void *context, enum hook hook,
                                        struct scratch *scratch) {
  struct frame frame = get_frame(context, hook);
  if (frame.start + ETH_HLEN > frame.end) {
    return false;
  }
  anew(scratch)->packet = (struct packet){};
  bool is_read = ether_type(frame) == bpf_htons(ETH_P_IP)
                     ? read_ipv4(context, hook, scratch)
                     : ether_type(frame) == bpf_htons(ETH_P_IPV6) &&
                           read_ipv6(context, hook, scratch);
  // A destination of zeros would be taken for a NodePort's key.
  const __u64 *destination = anew(scratch)->packet.dialled.address.halves;
  return is_read && (destination[0] | destination[1]) != 0;
}

#endif
