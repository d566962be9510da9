package pidcap.enricher.analysis;

import com.google.protobuf.ByteString;
import com.google.protobuf.CodedOutputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import pidcap.enricher.attribution.FlowAttributor.PacketOwners;
import pidcap.enricher.decode.HeaderDetails;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Packet;
import pidcap.state.AnalysisState;
import pidcap.state.FlowTable;
import pidcap.v1.Header;
import pidcap.v1.Names;

/**
 * The connection log and covert-channel detector of one probe run. The analysis reads attributions
 * and never changes them. An exception inside it is counted as a fault and resets the affected
 * state.
 */
public final class RunAnalysis {
  private static final Logger LOG = LoggerFactory.getLogger(RunAnalysis.class);

  private static final class State {

    StreamReassembler reassembler = new StreamReassembler();
    ConnectionTracker tracker = new ConnectionTracker();
    final BatchReport.RateLimits rateLimits = new BatchReport.RateLimits();
    long clockOffsetNs;
    long faultCount;
    long unreportedFaultCount;

    static State decodeState(AnalysisState stored) {
      State state = new State();
      state.reassembler.restoreState(stored.getReassembler());
      state.tracker.restoreState(stored, new AnalysisStateCodec(stored));
      state.rateLimits.restoreState(stored.getRateLimits());
      state.clockOffsetNs = stored.getClockOffsetNs();
      state.faultCount = stored.getFaultCount();
      state.unreportedFaultCount = stored.getUnreportedFaultCount();
      return state;
    }

    /** Returns a serialized {@link AnalysisState}. */
    byte[] serializeState() throws IOException {
      AnalysisStateCodec codec = new AnalysisStateCodec();
      ByteString.Output buffer = ByteString.newOutput();
      CodedOutputStream output = CodedOutputStream.newInstance(buffer);
      tracker.writeConnections(output, codec);
      AnalysisState otherFields =
          codec.buildState(
              AnalysisState.newBuilder()
                  .setReassembler(reassembler.encodeState())
                  .setTracker(tracker.encodeState(codec))
                  .setRateLimits(rateLimits.encodeState())
                  .setClockOffsetNs(clockOffsetNs)
                  .setFaultCount(faultCount)
                  .setUnreportedFaultCount(unreportedFaultCount));
      otherFields.writeTo(output);
      output.flush();
      return buffer.toByteString().toByteArray();
    }

    long estimateHeapBytes() {
      return reassembler.estimateHeapBytes() + tracker.estimateHeapBytes();
    }
  }

  private final AnalysisPool pool;
  private final AnalysisOptions options;
  private final List<OutputRecord> outputs = new ArrayList<>();
  private State state = new State();
  private boolean hasChanged;
  private boolean hasWarnedOfEviction;
  private long heapBytes;

  RunAnalysis(AnalysisPool pool, byte[] stored) {
    this.pool = pool;
    options = pool.options;
    if (stored != null && options.isEnabled()) {
      try {
        state = State.decodeState(AnalysisStateCodec.parseState(stored));
      } catch (RuntimeException error) {
        recordFault(error);
      }
    }
    hasChanged = stored != null && !options.isEnabled();
  }

  /** Returns the estimated heap size as of the latest batch. */
  long getHeapBytes() {
    return heapBytes;
  }

  private void enforceBudget(BatchReport report) {
    long budgetBytes = pool.getBudgetBytes(heapBytes);
    while (state.estimateHeapBytes() > budgetBytes) {
      if (!hasWarnedOfEviction) {
        LOG.warn(
            "the connection log exceeds its heap budget and evicts connections: increase the heap");
        hasWarnedOfEviction = true;
      }
      state.reassembler.evictEntries();
      state.tracker.evictEntries(report);
    }
    long previousBytes = heapBytes;
    heapBytes = state.estimateHeapBytes();
    pool.addHeapBytes(heapBytes - previousBytes);
  }

  private void recordFault(Throwable error) {
    state.unreportedFaultCount++;
    if (Long.bitCount(++state.faultCount) == 1) {
      LOG.warn("a fault has reset the connection log of a run; attribution is unaffected", error);
    }
  }

  /**
   * Parses the payload samples of an arriving batch. Returns serialized fields to append to its
   * flow table.
   */
  public byte[] parseSamples(byte[] samples, long watermarkNs) {
    try {
      hasChanged |= options.isConnectionLogEnabled();
      return options.isConnectionLogEnabled()
          ? state.reassembler.parseSamples(samples, watermarkNs).toByteArray()
          : new byte[0];
    } catch (RuntimeException | StackOverflowError error) {
      recordFault(error);
      state.reassembler = new StreamReassembler();
      return new byte[0];
    }
  }

  /**
   * Analyzes a batch that has been attributed, and adds its connection log to {@code attribution}.
   */
  public void analyzeBatch(
      FlowTable table,
      List<Packet> packets,
      PacketOwners[] packetOwners,
      Names.Builder attribution) {
    if (!options.isEnabled()) {
      return;
    }
    hasChanged = true;
    state.clockOffsetNs = table.getClockOffsetNs();
    BatchReport report =
        new BatchReport(table.getHeader(), state.clockOffsetNs, options, state.rateLimits);
    try {
      // The details are missing if the batch was decoded while the analysis was disabled.
      boolean hasDetails = table.getDetails().size() == packets.size() * HeaderDetails.BYTES;
      state.tracker.addBatch(table, hasDetails ? packets : List.of(), packetOwners, report);
      enforceBudget(report);
      report.countOmitted(
          table.getUnparsedDnsCount() + state.unreportedFaultCount + (hasDetails ? 0 : 1));
      state.unreportedFaultCount = 0;
      report.publishOmissions();
    } catch (RuntimeException error) {
      recordFault(error);
      state.tracker = new ConnectionTracker();
      report.countOmitted(1);
    }
    outputs.addAll(report.outputs);
    if (options.isConnectionLogEnabled()) {
      attribution.setConnectionLog(report.connectionLog);
    }
  }

  public void handleTimeout(Header runHeader) {
    BatchReport report = new BatchReport(runHeader, state.clockOffsetNs, options, state.rateLimits);
    try {
      state.tracker.publishUnreportedTraffic(report);
    } catch (RuntimeException error) {
      recordFault(error);
    }
    hasChanged |= options.isEnabled();
    outputs.addAll(report.outputs);
  }

  public List<OutputRecord> drainOutputs() {
    List<OutputRecord> drained = List.copyOf(outputs);
    outputs.clear();
    return drained;
  }

  /** Returns whether the state has changed since it was last serialized. */
  public boolean hasChanged() {
    return hasChanged;
  }

  /** Returns the value of "analysis-v1", or null if the analysis is disabled. */
  public byte[] serializeState() {
    hasChanged = false;
    if (!options.isEnabled()) {
      return null;
    }
    try {
      if (options.hasCheckpointDirectory) {
        return state.serializeState();
      }
    } catch (IOException | RuntimeException error) {
      recordFault(error);
    }
    // Restoring an empty value counts as a fault, which reports the lost state.
    return new byte[0];
  }
}
