/* A round trip in waves: hybrid_ep/executor/waves.py.
 *
 * A rank is a host and two streams, each of which runs what the host has queued, in order. Rank 1
 * is only its turns: it takes them in the same order, at any pace, and may die before any.
 */
#include "common.pml"

#define TURNS (2 * WAVES)

/* How far the host has queued each stream, and how far that has run. */
byte sent, computing, transfers, gemms;
bool counted[WAVES], made, broken, dead;
byte peer_turns;

/* The rows of wave w lie in block place[w]. The host frees it as soon as it has queued the GEMM. */
byte place[WAVES], block[WAVES], answer[WAVES];

active proctype host() {
  byte wave;
  EACH(wave, WAVES) {
    atomic {
#ifdef NO_KEEP
      place[wave] = 0;
#else
      place[wave] = (wave > 0 && gemms >= wave -> place[wave - 1] : wave);
#endif
      sent++
    }
    counted[wave] || broken; /* A dispatch of exact size. */
    computing++
  }
  sent = TURNS
}

active proctype side_stream() {
  byte turn;
  EACH(turn, TURNS) {
    sent > turn;
#ifndef NO_FORK
    made;
#endif
#ifndef NO_MARK
    turn < WAVES || gemms > turn - WAVES;
#endif
    if
    :: peer_turns > turn
#ifndef NO_DEADLINE
    :: (dead && peer_turns <= turn) || broken -> broken = true
#endif
    fi;
    if
    :: !broken && turn < WAVES ->
       counted[turn] = true;
       assert(made);
       block[place[turn]] = ROW(1, turn)
    :: !broken && turn >= WAVES -> assert(answer[turn - WAVES] == ROW(1, turn - WAVES))
    :: else
    fi;
    transfers++
  }
}

active proctype callers_stream() {
  byte wave;
  made = true; /* The tokens. */
  EACH(wave, WAVES) {
    computing > wave;
#ifndef NO_JOIN
    transfers > wave;
#endif
    answer[wave] = block[place[wave]];
    gemms++
  }
  transfers == TURNS;
  assert(broken || peer_turns == TURNS) /* So a result that lacks a turn comes with an error. */
}

active proctype peer() {
  do
  :: peer_turns < TURNS && peer_turns <= transfers -> peer_turns++
  :: dead = true -> break
  od
}
