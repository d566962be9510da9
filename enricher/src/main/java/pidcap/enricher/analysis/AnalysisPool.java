package pidcap.enricher.analysis;

/**
 * Divides one subtask's heap budget among the analyses of its probe runs. Each run has its own
 * limits, but a scan of a whole fleet would bring all runs to them at once and exhaust the heap
 * that attribution needs.
 */
public final class AnalysisPool {
  final AnalysisOptions options;

  private final long heapBytesMax;
  private long heapBytes;
  private int runCount;

  public AnalysisPool(AnalysisOptions options, long heapBytesMax) {
    this.options = options;
    this.heapBytesMax = heapBytesMax;
  }

  /** Creates a run's analysis from {@code storedState}, which is null for a new run. */
  public RunAnalysis openAnalysis(byte[] storedState) {
    runCount++;
    return new RunAnalysis(this, storedState);
  }

  public void closeAnalysis(RunAnalysis analysis) {
    runCount--;
    heapBytes -= analysis.getHeapBytes();
  }

  /**
   * Returns the budget of a run that uses {@code usedBytes}: that plus all free bytes, and at least
   * an equal share.
   */
  long getBudgetBytes(long usedBytes) {
    return Math.max(heapBytesMax / runCount, usedBytes + heapBytesMax - heapBytes);
  }

  void addHeapBytes(long deltaBytes) {
    heapBytes += deltaBytes;
  }
}
