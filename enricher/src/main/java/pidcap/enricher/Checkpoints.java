package pidcap.enricher;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Stream;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ExternalizedCheckpointRetention;
import org.apache.flink.configuration.StateRecoveryOptions;
import org.apache.flink.core.execution.RecoveryClaimMode;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Finds the newest intact checkpoint. Without high availability, Flink does not find its own
 * checkpoints after a restart.
 */
final class Checkpoints {
  static final String RESUME_MESSAGE = "resuming from {}";

  private static final Logger LOG = LoggerFactory.getLogger(Checkpoints.class);

  /** The number of checkpoints kept. The older one is the fallback if the newest is damaged. */
  private static final int RETAINED_COUNT = 2;

  private Checkpoints() {}

  /** Returns a file URI without percent-encoding, because Flink does not decode it. */
  static String formatUri(Path path) {
    return "file://" + path.toAbsolutePath();
  }

  /**
   * Makes Flink write checkpoints under {@code root} and resume from the newest intact one there.
   */
  static void configureRecovery(Path root, Configuration flinkConfiguration) throws IOException {
    Files.createDirectories(root);
    flinkConfiguration.set(CheckpointingOptions.CHECKPOINTS_DIRECTORY, formatUri(root));
    flinkConfiguration.set(
        CheckpointingOptions.EXTERNALIZED_CHECKPOINT_RETENTION,
        ExternalizedCheckpointRetention.RETAIN_ON_CANCELLATION);
    flinkConfiguration.set(CheckpointingOptions.MAX_RETAINED_CHECKPOINTS, RETAINED_COUNT);
    List<Path> directories = listNewestFirst(root);
    StoredCheckpoint selected = null;
    for (Path directory : directories) {
      try {
        StoredCheckpoint checkpoint = StoredCheckpoint.loadCheckpoint(directory);
        if (selected == null) {
          selected = checkpoint;
        } else if (directory.getFileName().toString().startsWith("chk-")) {
          deleteSuperseded(checkpoint, selected);
        }
      } catch (IOException error) {
        LOG.warn(
            "the checkpoint {} is damaged and will not be used: {}", directory, error.toString());
        markDamaged(directory);
      }
    }
    if (selected != null) {
      LOG.info(RESUME_MESSAGE, selected.directory());
      flinkConfiguration.set(StateRecoveryOptions.SAVEPOINT_PATH, formatUri(selected.directory()));
      flinkConfiguration.set(StateRecoveryOptions.RESTORE_MODE, RecoveryClaimMode.CLAIM);
    } else if (!directories.isEmpty()) {
      LOG.warn("no checkpoint in {} is intact: reading the topics from their start", root);
    }
  }

  /**
   * Lists the completed checkpoints: JOB/chk-N/_metadata exists only once a checkpoint is complete.
   */
  private static List<Path> listNewestFirst(Path root) throws IOException {
    try (Stream<Path> files =
        Files.find(root, 3, (path, attributes) -> path.endsWith(StoredCheckpoint.METADATA))) {
      return files
          .sorted(Comparator.comparingLong((Path path) -> path.toFile().lastModified()).reversed())
          .map(Path::getParent)
          .toList();
    }
  }

  /**
   * Deletes an older checkpoint. Flink deletes only the one that it claims, so the others would
   * accumulate.
   */
  private static void deleteSuperseded(StoredCheckpoint superseded, StoredCheckpoint selected) {
    try {
      Files.delete(superseded.directory().resolve(StoredCheckpoint.METADATA));
      for (Path file : superseded.stateFiles().keySet()) {
        if (!selected.stateFiles().containsKey(file)) {
          Files.deleteIfExists(file);
        }
      }
      Files.delete(superseded.directory());
    } catch (IOException error) {
      LOG.warn("cannot delete the old checkpoint {}: {}", superseded.directory(), error.toString());
    }
  }

  /**
   * Renames the metadata file so that later starts skip the checkpoint. Its files stay for
   * inspection.
   */
  private static void markDamaged(Path directory) {
    Path metadata = directory.resolve(StoredCheckpoint.METADATA);
    try {
      Files.move(
          metadata,
          directory.resolve(StoredCheckpoint.METADATA + ".damaged"),
          StandardCopyOption.REPLACE_EXISTING);
    } catch (IOException error) {
      LOG.warn("cannot rename {}: {}", metadata, error.toString());
    }
  }
}
