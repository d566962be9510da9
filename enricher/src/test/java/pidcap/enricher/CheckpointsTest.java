package pidcap.enricher;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.Arrays;
import java.util.List;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.StateRecoveryOptions;
import org.apache.flink.runtime.checkpoint.OperatorState;
import org.apache.flink.runtime.checkpoint.OperatorSubtaskState;
import org.apache.flink.runtime.checkpoint.metadata.CheckpointMetadata;
import org.apache.flink.runtime.jobgraph.OperatorID;
import org.apache.flink.runtime.state.KeyGroupRangeOffsets;
import org.apache.flink.runtime.state.KeyGroupsStateHandle;
import org.apache.flink.runtime.state.filesystem.FileStateHandle;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class CheckpointsTest {
  private static final int STATE_BYTES = 100;

  @TempDir private Path root;

  private Path writeCheckpoint(int id) throws IOException {
    Path directory = Files.createDirectories(root.resolve("a job/chk-" + id));
    Path stateFile = Files.write(directory.resolve("state"), new byte[STATE_BYTES]);
    FileStateHandle file =
        new FileStateHandle(
            new org.apache.flink.core.fs.Path(Checkpoints.formatUri(stateFile)), STATE_BYTES);
    OperatorState operator = new OperatorState("name", "uid", new OperatorID(), 1, 1);
    operator.putState(
        0,
        OperatorSubtaskState.builder()
            .setManagedKeyedState(new KeyGroupsStateHandle(new KeyGroupRangeOffsets(0, 0), file))
            .build());
    Path metadata = directory.resolve("_metadata");
    try (OutputStream output = Files.newOutputStream(metadata)) {
      org.apache.flink.runtime.checkpoint.Checkpoints.storeCheckpointMetadata(
          new CheckpointMetadata(id, List.of(operator), List.of()), output);
    }
    Files.setLastModifiedTime(metadata, FileTime.fromMillis(1000L * id));
    return directory;
  }

  private String selectCheckpoint() throws IOException {
    Configuration flinkConfiguration = new Configuration();
    Checkpoints.configureRecovery(root, flinkConfiguration);
    return flinkConfiguration.get(StateRecoveryOptions.SAVEPOINT_PATH);
  }

  @Test
  void restoresNewestAndDeletesOlder() throws IOException {
    Path older = writeCheckpoint(1);
    Path newest = writeCheckpoint(2);
    assertThat(selectCheckpoint()).isEqualTo(Checkpoints.formatUri(newest));
    assertThat(older).doesNotExist();
  }

  @Test
  void truncatedMetadataFallsBackToOlder() throws IOException {
    Path older = writeCheckpoint(1);
    Path metadata = writeCheckpoint(2).resolve("_metadata");
    byte[] intact = Files.readAllBytes(metadata);
    for (int length = 0; length < intact.length; length++) {
      Files.write(metadata, Arrays.copyOf(intact, length));
      assertThat(selectCheckpoint()).as("%d bytes", length).isEqualTo(Checkpoints.formatUri(older));
    }
  }

  @Test
  void damagedStateFilesSelectNoCheckpoint() throws IOException {
    Files.delete(writeCheckpoint(1).resolve("state"));
    Files.write(writeCheckpoint(2).resolve("state"), new byte[STATE_BYTES - 1]);
    assertThat(selectCheckpoint()).isNull();
  }
}
