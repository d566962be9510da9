package pidcap.enricher.model;

import pidcap.v1.Process;

/** Identifies one process from fork to exit, across exec and renaming. */
public record ProcessKey(int pid, long startNs) {
  public static ProcessKey fromProcess(Process process) {
    return new ProcessKey(process.getPid(), process.getStartNs());
  }
}
