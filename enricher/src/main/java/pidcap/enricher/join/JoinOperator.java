package pidcap.enricher.join;

import org.apache.flink.runtime.state.StateSnapshotContext;
import org.apache.flink.streaming.api.operators.co.KeyedCoProcessOperator;
import org.apache.flink.streaming.api.watermark.Watermark;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.model.OutputRecord;

/**
 * Runs {@link AttributionFunction}, and advances event time only once, when both inputs have ended.
 * Flink's own final watermark would arrive as soon as one input has ended and the other is briefly
 * idle.
 */
public final class JoinOperator
    extends KeyedCoProcessOperator<String, InputRecord, InputRecord, OutputRecord> {
  private static final long serialVersionUID = 1;

  public JoinOperator(Long replayEndMs, AnalysisOptions options) {
    super(new AttributionFunction(replayEndMs, options));
  }

  @Override
  public void snapshotState(StateSnapshotContext context) throws Exception {
    ((AttributionFunction) getUserFunction()).storeAnalyses(this::setCurrentKey);
    super.snapshotState(context);
  }

  @Override
  public void processWatermark(Watermark ignored) {}

  @Override
  public void finish() throws Exception {
    super.processWatermark(Watermark.MAX_WATERMARK);
    super.finish();
  }
}
