package pidcap.enricher.analysis;

import java.util.BitSet;
import java.util.List;
import java.util.Map;
import pidcap.v1.Application;
import pidcap.v1.Outcome;
import pidcap.v1.Process;
import pidcap.v1.Reason;

/**
 * The layout of "analysis-v1" in checkpoints of release 0.4.0. {@link KryoStateReader} maps each
 * field to its counterpart in analysis_state.proto, which documents it.
 *
 * <p>These declarations are a stored format. Kryo matches classes and fields by name, orders a
 * record's components by name, and omits the class of a value whose declared type is final. So no
 * name, type or {@code final} modifier in this file may change.
 */
final class KryoState {
  private KryoState() {}

  static final class State {
    Streams streams;
    Conversations conversations;
    Rates rates;
    long clockOffsetNs;
    long faults;
    long untoldFaults;
  }

  record FiveTuple(
      int protocol,
      int addressBytes,
      long sourceHigh,
      long sourceLow,
      int sourcePort,
      long destinationHigh,
      long destinationLow,
      int destinationPort) {}

  record Verdict(Process process, int uid, Reason reason) {}

  static final class Allowance {
    long costNs;
    long spentUntilNs;
  }

  static final class Rates {
    Allowance answered;
    Allowance named;
    Allowance unanswered;
    Allowance alerts;
  }

  static final class Streams {
    Map<FiveTuple, Stream> streams;
    Allowance dnsMessages;
  }

  static final class Stream {
    int firstByte;
    long openedNs;
    boolean isClients;
    boolean isOpenedHere;
    byte[] bytes;
    BitSet filled;
  }

  static final class Conversations {
    Map<FiveTuple, Conversation> table;
    Detector detector;
    long nowNs;
    long sweptNs;
    long meanBytes;
  }

  static final class Conversation {
    FiveTuple tuple;
    long firstNs;
    long firstUtcNs;
    TcpState tcp;
    int ownSide;
    List<Party> parties;
    long lastNs;
    long lastUtcNs;
    long recordedNs;
    boolean hasEnded;
    Application application;
    Watch[] watches;
    long[] paths;
    long[] heardNs;
    long answerNs;
    int unansweredQuestions;
  }

  static final class Party {
    Verdict who;
    int side;
    long firstUtcNs;
    long lastUtcNs;
    long[] packets;
    long[] bytes;
    int records;
    boolean hasNews;
  }

  static final class TcpState {
    Sending[] sides;
    boolean hasHandshake;
    int openingSequence;
    long synNs;
    long handshakeNs;
    boolean isAccepted;
    Outcome outcome;
    int talking;
    int finished;
  }

  static final class Sending {
    long retransmissions;
    long reordered;
    int repeats;
    boolean hasBegun;
    int next;
    List<Hole> holes;
    int[] ends;
    long[] sentNs;
    int timed;
    long samples;
    long minNs;
    long sumNs;
    long latestNs;
    long changesNs;
  }

  record Hole(int from, int to, long sinceNs) {}

  static final class Detector {
    Map<FiveTuple, Identification> counters;
    Map<Peer, Watch> firstPackets;
    int latestFirstTtl;
    int latestFirstTos;
  }

  record Peer(FiveTuple addresses, long process) {}

  static final class Identification {
    int latest;
    long latestNs;
  }

  static final class Watch {
    Verdict sender;
    FiveTuple tuple;
    long sinceNs;
    int[] scores;
    Identification own;
    boolean spansFlows;
    long latestNs;
    long packets;
    int tos;
    int ttl;
    int label;
    long classes;
    int alarmed;
  }
}
