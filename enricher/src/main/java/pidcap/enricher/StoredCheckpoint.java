package pidcap.enricher;

import java.io.BufferedInputStream;
import java.io.DataInputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.flink.runtime.checkpoint.metadata.CheckpointMetadata;
import org.apache.flink.runtime.state.IncrementalRemoteKeyedStateHandle;
import org.apache.flink.runtime.state.KeyGroupsStateHandle;
import org.apache.flink.runtime.state.OperatorStateHandle;
import org.apache.flink.runtime.state.StateObject;
import org.apache.flink.runtime.state.StreamStateHandle;
import org.apache.flink.runtime.state.filesystem.FileStateHandle;

/**
 * A completed checkpoint on disk.
 *
 * @param stateFiles the files that its metadata refers to, each with its size in bytes
 */
record StoredCheckpoint(Path directory, Map<Path, Long> stateFiles) {
  static final String METADATA = "_metadata";

  /** Throws if the metadata is damaged, or a state file is missing or has another size. */
  static StoredCheckpoint loadCheckpoint(Path directory) throws IOException {
    Map<Path, Long> stateFiles = new HashMap<>();
    readMetadata(directory).getOperatorStates().stream()
        .flatMap(operator -> operator.getStates().stream())
        .flatMap(subtask -> subtask.getDiscardables().stream())
        .flatMap(StoredCheckpoint::listStreams)
        .forEach(
            stream -> {
              if (stream instanceof FileStateHandle file) {
                stateFiles.put(Path.of(file.getFilePath().getPath()), file.getStateSize());
              }
            });
    for (Map.Entry<Path, Long> file : stateFiles.entrySet()) {
      long size = Files.size(file.getKey());
      if (size != file.getValue()) {
        throw new IOException(
            "%s has %d bytes instead of %d".formatted(file.getKey(), size, file.getValue()));
      }
    }
    return new StoredCheckpoint(directory, stateFiles);
  }

  private static CheckpointMetadata readMetadata(Path directory) throws IOException {
    try (DataInputStream input =
        new DataInputStream(
            new BufferedInputStream(Files.newInputStream(directory.resolve(METADATA))))) {
      return org.apache.flink.runtime.checkpoint.Checkpoints.loadCheckpointMetadata(
          input, StoredCheckpoint.class.getClassLoader(), Checkpoints.formatUri(directory));
    } catch (RuntimeException | OutOfMemoryError error) {
      // Flink allocates arrays by the lengths that it reads, without checking them.
      throw new IOException(METADATA + " is malformed: " + error, error);
    }
  }

  private static Stream<StreamStateHandle> listStreams(StateObject state) {
    if (state instanceof IncrementalRemoteKeyedStateHandle incremental) {
      return incremental.streamSubHandles();
    } else if (state instanceof KeyGroupsStateHandle keyed) {
      return Stream.of(keyed.getDelegateStateHandle());
    } else if (state instanceof OperatorStateHandle operator) {
      return Stream.of(operator.getDelegateStateHandle());
    }
    return state instanceof StreamStateHandle stream ? Stream.of(stream) : Stream.empty();
  }
}
