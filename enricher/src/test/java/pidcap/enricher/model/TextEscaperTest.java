package pidcap.enricher.model;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import com.google.protobuf.ByteString;
import java.security.MessageDigest;
import java.util.HexFormat;
import org.junit.jupiter.api.Test;

class TextEscaperTest {
  /** The digest is of the archiver's output in release 0.4.0. Its text.rs expects the same one. */
  @Test
  void escapesEveryCodePointLikeStoredArchives() throws Exception {
    MessageDigest digest = MessageDigest.getInstance("SHA-256");
    for (int codePoint = 0; codePoint <= Character.MAX_CODE_POINT; codePoint++) {
      if (codePoint < Character.MIN_SURROGATE || codePoint > Character.MAX_SURROGATE) {
        digest.update(
            TextEscaper.escapeBytes(ByteString.copyFromUtf8(Character.toString(codePoint)))
                .getBytes(UTF_8));
      }
    }
    assertThat(HexFormat.of().formatHex(digest.digest()))
        .isEqualTo("2f051067ae16f138dde35b89fab00f611b2ae0bc3a87e884595bc1bbefae46cc");
  }

  @Test
  void escapesTextLikeTheArchiver() {
    assertThat(
            TextEscaper.escapeBytes(
                ByteString.copyFromUtf8("a\n\u007f\\é日😀\u202e\u0085\u200b\u0301")
                    .concat(ByteString.fromHex("e697ff"))))
        .isEqualTo(
            "a\\x0a\\x7f\\\\é日😀\\"
                + "u{202e}\\"
                + "u{85}\\"
                + "u{200b}\\"
                + "u{301}\\xe6\\x97\\xff");
  }
}
