// A streamed tool loop through the JDK's default client, which offers an upgrade to HTTP/2.
// Run: java ToolLoop.java BASE_URL. It prints the model's last answer.

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.List;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

public class ToolLoop {
    static final String REQUEST = """
        {"stream": true, "temperature": 0, "messages": [%s], "tools": [{"type": "function", "function": {
          "name": "get_weather", "description": "The weather in a city",
          "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}}]}""";
    static final String CALL_AND_RESULT = """
        , {"role": "assistant", "tool_calls": [
            {"id": "%1$s", "type": "function", "function": {"name": "%2$s", "arguments": "%3$s"}}]},
          {"role": "tool", "tool_call_id": "%1$s", "content": "snow"}""";

    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var messages = "{\"role\": \"user\", \"content\": \"What is the weather in Oslo?\"}";
        while (true) {
            var request = HttpRequest.newBuilder(URI.create(args[0] + "/chat/completions"))
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(REQUEST.formatted(messages)))
                .build();
            var response = client.send(request, HttpResponse.BodyHandlers.ofLines());
            var lines = response.body().toList();
            if (response.statusCode() != 200 || !lines.contains("data: [DONE]")) {
                throw new IllegalStateException(String.join("\n", lines));
            }
            if (!joined(lines, "finish_reason", "").equals("tool_calls")) {
                System.out.println(joined(lines, "content", ""));
                return;
            }
            messages += CALL_AND_RESULT.formatted(
                joined(lines, "id", "call_"), joined(lines, "name", ""), joined(lines, "arguments", ""));
        }
    }

    // The strings under a key, still escaped, as the JDK has no JSON parser.
    static String joined(List<String> lines, String key, String prefix) {
        var value = Pattern.compile("\"" + key + "\":\"(" + prefix + "(?:[^\"\\\\]|\\\\.)*)\"");
        return lines.stream()
            .flatMap(line -> value.matcher(line).results())
            .map(match -> match.group(1))
            .collect(Collectors.joining());
    }
}
