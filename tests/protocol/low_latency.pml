/* One low-latency workspace: csrc/low_latency/slots.cuh.
 *
 * A sender never waits. Its slots are free because it has received the call before, whose notifies
 * prove that every peer has left the one before that. Every link here goes through the send buffer
 * and a NIC that may be late. A store within a node is the case in which it is not, and a rank that
 * pulls reads the send buffer itself. With REPLAY, a graph's call passes call 2, which is never
 * received.
 *
 * Rank 0 may lend a zero-copy buffer, and then waits to get it back: low_latency/combine.cu.
 */
#include "common.pml"

#ifdef NO_PARITY
#define PARITY(call) 0
#else
#define PARITY(call) ((call) % 2)
#endif

#ifdef ONE_SEND_BUFFER
#define SEND_COPY(call) 0
#else
#define SEND_COPY(call) PARITY(call)
#endif

#define PEERS for (step : 1 .. RANKS - 1)
#define PEER ((me + step) % RANKS)
#define LINK(from, to) ((from) * (RANKS - 1) + ((to) - (from) + RANKS - 1) % RANKS)
#define FROM(link) ((link) / (RANKS - 1))
#define TO(link) ((FROM(link) + 1 + (link) % (RANKS - 1)) % RANKS)
/* Where rows go apart, a slot's writer changes from call to call: low_latency/apart.cuh. */
#define SLOT(link, call) \
  links[LINK((TO(link) + RANKS - 1 - ((link) + (call) / 2) % (RANKS - 1)) % RANKS, TO(link))] \
      .slot[PARITY(call)]
#define LINKS (RANKS * (RANKS - 1))

/* The receiver's memory for one sender, and by call the puts and signals that the NIC holds. */
typedef Link {
  byte slot[2], notified[2];
  byte puts, signals
}

Link links[LINKS];
byte send_buffer[2 * RANKS];
byte buffer, released[2 * RANKS];  /* Rank 0's. */

#define LENT 128

#ifdef REPLAY
#define MAY_LEND(call) ((call) != 2)  /* A started call never lends. */
#else
#define MAY_LEND(call) true
#endif

#define BIT(call) (1 << (call))

#ifdef SIGNAL_PASSES_DATA
#define FENCED(call) true
#else
#define FENCED(call) !(links[link].puts & BIT(call))
#endif

#define MAY_LAND(call) \
  :: d_step { \
       links[link].puts & BIT(call) -> \
       SLOT(link, call) = send_buffer[2 * FROM(link) + SEND_COPY(call)]; \
       links[link].puts = links[link].puts & ~BIT(call) \
     } \
  :: d_step { \
       links[link].signals & BIT(call) && FENCED(call) -> \
       links[link].notified[PARITY(call)] = call; \
       links[link].signals = links[link].signals & ~BIT(call) \
     }

#if CALLS > 5
#error "the NIC needs a MAY_LAND for each call"
#endif

active [LINKS] proctype nic() {
  byte link = _pid;
end:
  do
  MAY_LAND(1) MAY_LAND(2) MAY_LAND(3) MAY_LAND(4) MAY_LAND(5)
  od
}

/* The slot stands for all channels' rows, and for the notify, which is sent even without rows. */
inline stage(number) {
  atomic {
    if
    :: lends = false
    :: me == 0 && MAY_LEND(number) -> lends = true; buffer = ROW(number, me)
    fi;
    send_buffer[2 * me + SEND_COPY(number)] = ROW(number, me) + LENT * lends
  }
}

/* One warp posts for all channels, so it must wait until each has staged. */
inline send(number) {
#ifndef POST_BEFORE_ALL_CHANNELS
  stage(number);
#endif
  PEERS {
    d_step {
      links[LINK(me, PEER)].puts = links[LINK(me, PEER)].puts | BIT(number);
      links[LINK(me, PEER)].signals = links[LINK(me, PEER)].signals | BIT(number)
    }
  }
#ifdef POST_BEFORE_ALL_CHANNELS
  stage(number)
#endif
}

inline receive() {
  PEERS {
    if
    :: links[LINK(PEER, me)].notified[PARITY(call)] == call ->
       atomic {
         assert(SLOT(LINK(PEER, me), call) % LENT == ROW(call, PEER));
         assert(send_buffer[2 * PEER + SEND_COPY(call)] % LENT == ROW(call, PEER));
         if
         :: SLOT(LINK(PEER, me), call) >= LENT ->
            assert(buffer == ROW(call, PEER));
            released[2 * me + PARITY(call)] = call
         :: else
         fi
       }
#ifdef WAIT_ONLY_FOR_ROWS
    :: me == 0  /* It expects none from this peer. */
#endif
    fi
  }
#ifndef NO_RELEASE
  if
  :: lends -> PEERS { released[2 * PEER + PARITY(call)] == call }
  :: else
  fi
#endif
}

active [RANKS] proctype rank() {
  byte me = _pid - LINKS, call, step;
  bool lends;
#ifdef TWO_SENDS_IN_A_WORKSPACE
  send(1);
  for (call : 1 .. CALLS - 1) { send(call + 1); receive() }
#elif defined(REPLAY)
  for (call : 1 .. CALLS) {
    send(call);
    if
    :: call == 2 ->
#ifdef NO_WORKSPACE_GUARD
       skip
#else
       PEERS { links[LINK(PEER, me)].notified[PARITY(call)] == call }
#endif
    :: else -> receive()
    fi
  }
#else
  for (call : 1 .. CALLS) { send(call); receive() }
#endif
}
