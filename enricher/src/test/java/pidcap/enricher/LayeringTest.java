package pidcap.enricher;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;

/** Checks that each package uses only the packages before it, which also excludes cycles. */
class LayeringTest {
  private static final Path SOURCE_ROOT = Path.of("src/main/java/pidcap/enricher");

  /** The empty name is the root package. */
  private static final List<String> LAYERS =
      List.of(
          "model", "protocol", "decode", "attribution", "analysis", "auth", "join", "kafka", "");

  /** Matches an import or a qualified name; group 1 is the subpackage. */
  private static final Pattern REFERENCE =
      Pattern.compile("pidcap\\.enricher\\.([a-z]*)\\.?[A-Z*]");

  @Test
  void packagesUseOnlyEarlierLayers() throws IOException {
    List<Path> sourceFiles;
    try (Stream<Path> paths = Files.walk(SOURCE_ROOT)) {
      sourceFiles = paths.filter(Files::isRegularFile).toList();
    }
    assertThat(sourceFiles).isNotEmpty();
    for (Path sourceFile : sourceFiles) {
      String layer = SOURCE_ROOT.relativize(sourceFile.getParent()).toString();
      assertThat(layer).as("the package of %s", sourceFile).isIn(LAYERS);
      List<String> usedLayers =
          REFERENCE
              .matcher(Files.readString(sourceFile))
              .results()
              .map(match -> match.group(1))
              .toList();
      assertThat(usedLayers)
          .as("the packages that %s uses", sourceFile)
          .isSubsetOf(LAYERS.subList(0, LAYERS.indexOf(layer) + 1));
    }
  }
}
